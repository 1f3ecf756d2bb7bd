"""What the compilers need on the dry GPU. Inductor's names here are private in 2.11 to 2.14."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from filelock import FileLock
from torch._inductor.constant_folding import ConstantFolder
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.runtime.autotuner import Autotuner


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def folding_on_the_cpu() -> Iterator[None]:
    """Inductor works out a graph's constants by running them, and a dry card would give it zeros."""
    run_node = ConstantFolder.run_node

    def run_on_the_cpu(folder: ConstantFolder, node: Any) -> Any:
        with _OnTheCpu():
            return run_node(folder, node)

    with mock.patch.object(ConstantFolder, "run_node", run_on_the_cpu):
        yield


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """One rank compiles each Triton kernel, and the others then find it in the cache."""
    compile_kernel = triton.compile

    def compile_in_turn(source: Any, *args: Any, **kwargs: Any) -> Any:
        name = hashlib.sha256(f"{source.hash()} {kwargs.get('options')}".encode()).hexdigest()
        with FileLock(Path(os.environ["DRY_GPU_MAIL"], f"{name}.lock")):
            return compile_kernel(source, *args, **kwargs)

    with mock.patch.object(triton, "compile", compile_in_turn):
        yield


@contextlib.contextmanager
def tuning_nothing() -> Iterator[None]:
    """Timing means nothing here, so a kernel that would tune its tiles takes the first that fit."""

    def run_first(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        *earlier, last = tuner.prune_configs(kwargs)
        for config in earlier:
            with contextlib.suppress(triton.OutOfResources):
                return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **last.all_kwargs())

    with mock.patch.object(Autotuner, "run", run_first):
        yield
