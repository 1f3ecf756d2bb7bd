"""Profiler traces and CUDA memory snapshots, in torchtitan's folders."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from titanlite import torch_private
from titanlite.config.schema import Profiling
from titanlite.parallel.mesh import World

SNAPSHOT_ENTRIES = 100_000


@contextlib.contextmanager
def profiling(
    config: Profiling, folder: Path, world: World, done: int
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call after each step."""
    snapshots = config.enable_memory_snapshot and world.device.type == "cuda"

    def output_file(kind: str, iteration: object, name: str) -> str:
        path = folder / kind / f"iteration_{iteration}"
        path.mkdir(parents=True, exist_ok=True)
        return str(path / f"rank{world.rank}_{name}")

    def snapshot(iteration: object) -> None:
        file = output_file(config.save_memory_snapshot_folder, iteration, "memory_snapshot.pickle")
        torch_private.dump_memory_snapshot(file)

    def export_trace(finished: Any) -> None:
        file = output_file(config.save_traces_folder, finished.step_num, "trace.json")
        finished.export_chrome_trace(file)

    def after_step(step: int) -> None:
        if profiler is not None:
            profiler.step()
        if snapshots and step % config.profile_freq == 0:
            snapshot(step)

    profiler: Any = None
    if config.enable_profiling:
        warmup, active = config.profiler_warmup, config.profiler_active
        wait = config.profile_freq - warmup - active
        profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=wait, warmup=warmup, active=active),
            on_trace_ready=export_trace,
            record_shapes=True,
        )
        profiler.step_num = done
        profiler.current_action = profiler.schedule(done)
    if snapshots:
        torch_private.record_memory_history(SNAPSHOT_ENTRIES)
    try:
        with profiler or contextlib.nullcontext():
            yield after_step
    except torch.OutOfMemoryError:
        if snapshots:
            snapshot("exit")
        raise
