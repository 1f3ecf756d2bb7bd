"""Runs a function under Triton's interpreter, in one process that serves every test.

Triton reads TRITON_INTERPRET as it is imported, so a process cannot both interpret and compile.
"""

import functools
import multiprocessing
import multiprocessing.util
import os
from concurrent.futures import ProcessPoolExecutor


def _start():
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    from tests.support.ranks import stop_all

    # A child waits for its own children before atexit runs.
    multiprocessing.util.Finalize(None, stop_all, exitpriority=20)


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def interpreted(function, *args):
    """Return `function(*args)`. It must be a module-level function, and may call `on_ranks`."""
    return _worker().submit(function, *args).result()


def on_device(device, function, *args):
    """Return `function(device, *args)`: compiled on a GPU, and interpreted on a CPU."""
    return interpreted(function, device, *args) if device == "cpu" else function(device, *args)
