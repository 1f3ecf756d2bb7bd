"""Profiler traces and CUDA memory snapshots, in torchtitan's folders."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from titanlite import torch_private
from titanlite.config.schema import Profiling
from titanlite.errors import gist
from titanlite.parallel.mesh import World

log = logging.getLogger(__name__)

SNAPSHOT_ENTRIES = 100_000


@contextlib.contextmanager
def profiling(
    config: Profiling, folder: Path, world: World, done: int
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call after each step."""
    snapshots = config.enable_memory_snapshot and world.device.type == "cuda"

    def write(kind: str, iteration: object, name: str, dump: Callable[[str], None]) -> None:
        file = folder / kind / f"iteration_{iteration}" / f"rank{world.rank}_{name}"
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            dump(str(file))
        except (OSError, RuntimeError) as error:
            log.warning("Cannot write %s: %s. The run goes on.", file, gist(error))

    def snapshot(iteration: object) -> None:
        kind, dump = config.save_memory_snapshot_folder, torch_private.dump_memory_snapshot
        write(kind, iteration, "memory_snapshot.pickle", dump)

    def export_trace(done: Any) -> None:
        write(config.save_traces_folder, done.step_num, "trace.json", done.export_chrome_trace)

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
