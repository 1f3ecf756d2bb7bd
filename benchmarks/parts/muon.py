"""How many tokens Muon needs to reach AdamW's final validation loss, on the default job.

Each optimizer's rate is the best of a sweep on seed 0. Muon then runs whole schedules of several
lengths, since a run that is cut short has not decayed. Runs that are found in --out are reused.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.arguments import OVERRIDES, add_results_folder, positive
from benchmarks.markdown import table
from titanlite import load_config
from titanlite.errors import UserError

OPTIMIZERS = ("AdamW", "Muon")
LENGTHS = (1.0, 0.75, 0.5, 0.375)
"""Muon's runs, as shares of the job's steps."""


class Run(NamedTuple):
    optimizer: str
    lr: float
    seed: int
    steps: int


class Runner(NamedTuple):
    folder: Path
    flags: list[str]
    workers: int

    def curves(self, runs: list[Run]) -> dict[Run, np.ndarray]:
        """Return each run's validations, as rows of tokens and loss."""
        with ThreadPoolExecutor(self.workers) as pool:
            return dict(zip(runs, pool.map(self._curve, runs), strict=True))

    def _curve(self, run: Run) -> np.ndarray:
        folder = self.folder / "-".join(map(str, run))
        if not (folder / "done").exists():
            settings = {
                "job.dump_folder": folder,
                "optimizer.name": run.optimizer,
                "optimizer.lr": run.lr,
                "debug.seed": run.seed,
                "training.steps": run.steps,
                "validation.freq": 50,
                "checkpoint.enable": False,
                "metrics.enable_tensorboard": False,
            }
            flags = [*self.flags, *(f"--{key}={value}" for key, value in settings.items())]
            command = [sys.executable, "-m", "titanlite", "train", *flags]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise UserError(f"{run} failed:\n{done.stderr[-2000:]}")
            (folder / "done").touch()
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return np.array(
            [(x["tokens"], x["validation_loss"]) for x in lines if "validation_loss" in x]
        )


def tokens_to_reach(loss: float, ends: np.ndarray) -> float | None:
    """Interpolate in log tokens between the two whole runs that end on either side of `loss`."""
    ends = ends[np.argsort(ends[:, 0])]
    for (fewer, above), (more, below) in itertools.pairwise(ends):
        if above >= loss > below:
            return float(fewer * (more / fewer) ** ((above - loss) / (above - below)))
    return None


def plot(curves: dict[Run, np.ndarray], sweep: dict[Run, np.ndarray], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    for name, colour in zip(OPTIMIZERS, ("C0", "C1"), strict=True):
        own = {run: curve for run, curve in curves.items() if run.optimizer == name}
        for number, (run, curve) in enumerate(own.items()):
            label = None if number else f"{name}, lr {run.lr:g}"
            left.plot(curve[:, 0] / 1e3, curve[:, 1], colour, linewidth=0.7, alpha=0.6)
            left.plot(curve[-1, 0] / 1e3, curve[-1, 1], f"{colour}o", markersize=4, label=label)
        swept = [(run.lr, curve[-1, 1]) for run, curve in sweep.items() if run.optimizer == name]
        right.semilogx(*zip(*swept, strict=True), f"{colour}o-", markersize=4, label=name)
    target = np.mean([c[-1, 1] for run, c in curves.items() if run.optimizer == "AdamW"])
    left.axhline(target, color="C0", linestyle=":", label="AdamW's mean final loss")
    lowest = min(curve[-1, 1] for curve in curves.values())
    left.set(xlabel="thousands of tokens", ylabel="validation loss", title="A dot ends each run")
    left.set_ylim(lowest - 0.05, target + 0.6)
    rates = sorted({run.lr for run in sweep})
    right.set_xticks(rates, [f"{1e3 * rate:g}" for rate in rates])
    right.minorticks_off()
    right.set(xlabel="learning rate x 1000", ylabel="final validation loss", title="Seed 0")
    left.legend()
    right.legend()
    figure.savefig(file, dpi=100)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    add_results_folder(parser)
    rates = [1e-3, 2e-3, 3e-3, 4e-3, 6e-3, 8e-3, 16e-3]
    parser.add_argument("--rates", type=float, nargs="+", default=rates, help="those to sweep")
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--workers", type=positive, default=2, help="runs at once, a thread each")
    args, flags = parser.parse_known_args(words)
    steps = load_config(None, flags).training.steps
    runner = Runner(args.out / "muon", flags, args.workers)

    sweep = runner.curves([Run(name, lr, 0, steps) for name in OPTIMIZERS for lr in args.rates])
    best = {
        name: min(args.rates, key=lambda lr: sweep[Run(name, lr, 0, steps)][-1, 1])
        for name in OPTIMIZERS
    }
    kinds = [("AdamW", steps), *(("Muon", round(share * steps)) for share in LENGTHS)]
    seeds = range(args.seeds)
    curves = runner.curves([Run(name, best[name], s, n) for name, n in kinds for s in seeds])
    ends = np.array([curve[-1] for curve in curves.values()]).reshape(len(kinds), args.seeds, 2)
    rows = [
        {"Optimizer": name, "Rate": f"{best[name]:g}", "Tokens": f"{end[0, 0]:,.0f}"}
        | {f"Seed {seed}": f"{end[seed, 1]:.4f}" for seed in seeds}
        | {"Mean": f"{end[:, 1].mean():.4f}"}
        for (name, _), end in zip(kinds, ends, strict=True)
    ]
    print(table(rows), end="\n\n")
    compared = {f"Seed {seed}": ends[:, seed] for seed in seeds} | {"Mean": ends.mean(1)}
    for label, end in compared.items():
        if needed := tokens_to_reach(end[0, 1], end[1:]):
            print(f"{label}: Muon needs {needed:,.0f} tokens, {end[0, 0] / needed:.2f} x fewer.")
        else:
            print(f"{label}: AdamW's loss is not between those of Muon's runs.")
    for name in (name for name in OPTIMIZERS if best[name] in (min(args.rates), max(args.rates))):
        print(f"{name}'s best rate is at an end of the sweep. Widen --rates.")
    plot(curves, sweep, args.out / "muon.png")
    print(f"Plot: {args.out / 'muon.png'}")
    return 0
