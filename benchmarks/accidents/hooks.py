"""What is added to a rank: a watch on its calls, and a disk that can be full for some files."""

import builtins
import errno
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import titanlite

PACKAGE = f"{Path(titanlite.__file__).parent}/"
WATCHED = ("checkpoint/", "data/", "metrics/", "runtime/", "tools/", "train/", "files.py")


def watch_calls(see: Callable[[str], None]) -> None:
    """Call `see` with a name whenever this thread enters one of the run's own functions."""
    folders = tuple(PACKAGE + part for part in WATCHED)

    def trace(frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if code.co_filename.startswith(folders) and not code.co_name.startswith("<"):
            see(f"{Path(code.co_filename).stem}.{code.co_qualname}")

    sys.settrace(trace)


def watch_writes(is_full: Callable[[str], bool]) -> None:
    """Ask `is_full` at each write and new folder, with the path from the working folder.

    A write that fails leaves half of its bytes, as the last free block of a disk would.
    """
    real_open, real_mkdir = io.open, os.mkdir
    full = errno.ENOSPC, os.strerror(errno.ENOSPC)

    class File(io.FileIO):
        def write(self, data: Any) -> int:
            if is_full(os.path.relpath(self.name)):
                super().write(bytes(data)[: len(bytes(data)) // 2])
                raise OSError(*full)
            return super().write(data)

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        stream: Any = real_open(file, mode, *args, **kwargs)
        if isinstance(file, int) or mode[0] == "r" or "+" in mode:
            return stream
        stream.close()
        binary = io.BufferedWriter(File(file, "a" if "a" in mode else "w"))
        return binary if "b" in mode else io.TextIOWrapper(binary, stream.encoding)

    def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
        if not os.path.exists(path) and is_full(os.path.relpath(path)):
            raise OSError(*full)
        real_mkdir(path, *args, **kwargs)

    io.open = builtins.open = open_file
    os.mkdir = mkdir
