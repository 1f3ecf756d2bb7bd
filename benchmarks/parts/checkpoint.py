"""Measures how long a save pauses training, when it blocks and when it runs in the background.

docs/checkpoints.md has the figures.
"""

import argparse
import contextlib
import logging
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.arguments import OVERRIDES
from titanlite import load_config
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.metrics import records
from titanlite.parallel.mesh import World
from titanlite.runtime.process_group import RankInfo, process_group
from titanlite.runtime.signals import StopRequests
from titanlite.tools.train import check
from titanlite.train.start import start

SAVES = 6
JOB = [
    "--model.args.dim=512",
    "--model.args.n_layers=2",
    "--model.args.moe_inter_dim=512",
    "--compile.no-enable",
    "--metrics.no-enable-tensorboard",
]


def measure(config: Config, rank_info: RankInfo) -> tuple[list[float], list[float], int]:
    """Return each save's pause, its time until it is whole, and the bytes of one checkpoint."""
    pauses, totals = [], []
    job = check(config, rank_info)
    with process_group(rank_info, config.comm), contextlib.ExitStack() as stack:
        world = World(job.layout, rank_info.device)
        stack.enter_context(records.claimed(records.run_folder(config), world))
        trainer = start(job, world, lambda job: job, stack, stack.enter_context(StopRequests(None)))
        if trainer is None or not trainer.checkpointer.enabled:
            raise UserError("this job would save nothing. Leave its run folder and checkpoints on.")
        trainer.state.optimizer.create_state()
        for step in range(1, SAVES + 1):
            trainer.batches.finish(step)
            began = time.perf_counter()
            trainer.checkpointer.save(step, last=False, purge=True)
            pauses.append(time.perf_counter() - began)
            trainer.checkpointer.wait()  # In a real run, a save ends before the next one starts.
            totals.append(time.perf_counter() - began)
    files = (trainer.checkpointer.folder / f"step-{SAVES}").iterdir()
    return pauses, totals, sum(file.stat().st_size for file in files)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args, overrides = parser.parse_known_args(words)
    if args.folder and not Path(args.folder).is_dir():
        parser.error(f"--folder {args.folder} is not a folder.")
    logging.disable(logging.WARNING)
    rank_info, modes = RankInfo(), ["disabled", "async"]
    if rank_info.device.type == "cuda":
        modes.append("async_with_pinned_mem")
    blocking = None
    for mode in modes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            text = Path(folder, "text.txt")
            text.write_text("No step is taken, so any text will do.\n" * 1000)
            own = [f"--job.dump_folder={folder}/run", f"--checkpoint.async_mode={mode}"]
            own += [f"--training.dataset_path={text}", f"--training.data_cache={folder}/cache"]
            pauses, totals, size = measure(load_config(None, [*JOB, *own, *overrides]), rank_info)
        pause, whole = statistics.median(pauses[1:]), statistics.median(totals[1:])
        blocking = blocking or pause
        print(
            f"{mode}: {size / 2**20:.0f} MiB, first pause {pauses[0]:.3f} s, later pauses "
            f"{pause:.3f} s ({pause / blocking:.0%} of blocking), whole after {whole:.3f} s"
        )
    return 0
