"""What the trainer needs to know about its card, or its CPU: name, speed and memory."""

import contextlib
import functools
import gc
import os
import platform
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from titanlite.config.schema import Debug

GIB = 2**30

# These are NVIDIA's dense bf16 rates in TFLOP/s. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the generators that operators such as dropout draw from. The host does not wait."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the rate that MFU is a share of: from the card's data sheet, or else measured."""
    known = [
        rate
        for name, rate in PEAK_TFLOPS.items()
        if re.search(rf"{name}(?!\d| Laptop)", device_name(device))
    ]
    return known[0] * 1e12 if known and dtype == torch.bfloat16 else matmul_rate(device, dtype)


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.full((size, size), 0.5, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 8 and sum(times) < 0.3):
        start = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # A container may have a lower limit.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # Mapped token files are not the run's own.


def peak_memory(device: torch.device) -> tuple[int, int]:
    """Return the most bytes in use and reserved since the last call. A CPU has only its peak RSS."""
    if device.type != "cuda":
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
        return peak, peak
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    torch.cuda.reset_peak_memory_stats(device)
    return stats["active_bytes"]["all"]["peak"], stats["reserved_bytes"]["all"]["peak"]


@contextlib.contextmanager
def determinism(debug: Debug) -> Iterator[None]:
    """Apply `debug.deterministic`. Enter this before CUDA starts: cuBLAS reads its setting once."""
    before, threads = torch.get_deterministic_debug_mode(), torch.get_num_threads()
    if debug.layout_invariant:
        # Threads cut an operator's work at places that depend on its size, and round the ends apart.
        torch.set_num_threads(1)
    if debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=debug.deterministic_warn_only)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
        if debug.layout_invariant:
            torch.set_num_threads(threads)


@contextlib.contextmanager
def manual_gc() -> Iterator[None]:
    """Turn off automatic garbage collection, since a collection on one rank stalls them all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
