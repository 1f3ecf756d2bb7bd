"""Makes ranks take turns at each Triton kernel, so that one compiles it and the rest find it cached."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from filelock import FileLock


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    compile_kernel = triton.compile

    def compile_in_turn(source: Any, *args: Any, **kwargs: Any) -> Any:
        name = hashlib.sha256(f"{source.hash()} {kwargs.get('options')}".encode()).hexdigest()
        with FileLock(Path(os.environ["DRY_GPU_MAIL"], f"{name}.lock")):
            return compile_kernel(source, *args, **kwargs)

    with mock.patch.object(triton, "compile", compile_in_turn):
        yield
