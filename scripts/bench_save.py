"""Measures how long a save holds up training, blocking and in the background.

Run it as: python scripts/bench_save.py [--folder DISK] [--section.key=value ...]
docs/checkpoints.md has the figures.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from titanlite import load_config
from titanlite.config.schema import Config
from titanlite.parallel.world import Place, World, process_group
from titanlite.tools.launch import check
from titanlite.train.feed import Feed, Position
from titanlite.train.saver import Saver
from titanlite.train.trainee import build_trainee

SAVES = 6
MODEL = ["--model.args.dim=512", "--model.args.n_layers=2", "--model.args.moe_inter_dim=512"]


def measure(config: Config, world: World) -> tuple[list[float], list[float], int]:
    """Each save's pause, its time until it is whole, and the bytes of one checkpoint."""
    pauses, totals = [], []
    trainee, feed = build_trainee(config, world), Feed(config, world, Position())
    with Saver(config, trainee, feed) as saver:
        for step in range(1, SAVES + 1):
            start = time.perf_counter()
            saver.save(step)
            pauses.append(time.perf_counter() - start)
            saver.wait()  # Saves are taken to be further apart than one takes to write.
            totals.append(time.perf_counter() - start)
    files = (saver.folder / f"step-{SAVES}").iterdir()
    return pauses, totals, sum(file.stat().st_size for file in files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options, overrides = parser.parse_known_args()
    logging.disable(logging.WARNING)
    place = Place()
    modes = ["disabled", "async"] + ["async_with_pinned_mem"] * (place.device.type == "cuda")
    blocking = None
    for mode in modes:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            text = Path(folder, "text.txt")
            text.write_text("No step is taken, so any text will do.\n" * 1000)
            own = [f"--job.dump_folder={folder}", f"--checkpoint.async_mode={mode}"]
            own += [f"--training.dataset_path={text}", f"--training.data_cache={folder}/cache"]
            config = load_config(None, [*MODEL, *own, *overrides])
            with process_group(place, config.comm):
                pauses, totals, size = measure(config, World(check(config, place), place.device))
        pause = statistics.median(pauses[1:])
        blocking = blocking or pause
        print(
            f"{mode}: {size / 2**20:.0f} MiB, first pause {pauses[0]:.3f} s, later pauses {pause:.3f} s "
            f"({pause / blocking:.0%} of blocking), whole after {statistics.median(totals[1:]):.3f} s"
        )


if __name__ == "__main__":
    main()
