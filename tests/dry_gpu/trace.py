"""The stand-in's record of what the host asked of the device, a line for each request.

    launch STREAM KERNEL             gemm                  replay (of a graph)
    record EVENT STREAM              await EVENT STREAM    done EVENT (a query found it complete)
    sync stream|event|device|free HANDLE                   (the host waits)
    nccl CALL BYTES RANKS STREAM
    read|write STREAM ADDRESS BYTES WHO
    allocate ADDRESS STREAM          free ADDRESS

Numbers are decimal, and the default stream is 0. NCCL notes the buffers that it reads and writes.
All other accesses, and the last two kinds of line, come from accesses.py.
"""

import ctypes
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.dry_gpu.build import LIBRARY


@functools.cache
def _stand_in() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def write_to(path: Path | str | None) -> None:
    """Flush the trace, and go on at the end of `path`. None stops it."""
    _stand_in().dry_trace(None if path is None else str(path).encode())


def note(line: str) -> None:
    _stand_in().dry_note(line.encode())


def of(function: Callable[[], object]) -> list[str]:
    """The trace of one call."""
    with tempfile.NamedTemporaryFile("r") as file:
        write_to(file.name)
        try:
            function()
        finally:
            write_to(None)
        return file.read().splitlines()
