"""Trains small models on four CPU ranks at expert degree 4, and counts replays and padding.

The counts follow from the routing alone, so they hold for any device. docs/parallelism.md has them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from benchmarks import ROOT
from benchmarks.arguments import positive
from benchmarks.markdown import Row, print_rows

SETTLING_STEPS = 20
MANY_EXPERTS = "model.args.num_experts=64 model.args.moe_inter_dim=32 training.local_batch_size=32"
JOBS = {
    "default": "",
    "deepseek_v3": f"model.name=deepseek_v3 model.args.top_k=6 {MANY_EXPERTS}",
    "qwen3": f"model.name=qwen3 model.args.top_k=8 {MANY_EXPERTS}",
}
COMMON = "parallelism.expert_parallel_degree=4 validation.no-enable job.sample_prompt=None"
PLUGIN = Path(__file__).with_name("collapse.py")


def _train(folder: Path, settings: str, *more: str) -> None:
    words = [f"--{each}" for each in f"{COMMON} {settings}".split()]
    environment = {"NGPU": "4", "CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    subprocess.run(
        [
            ROOT / "run_train.sh",
            *words,
            f"--job.dump_folder={folder}",
            f"--job.plugins={PLUGIN}",
            *more,
        ],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        check=True,
    )


def _row(name: str, folder: Path, first: int) -> Row:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = lines[first + SETTLING_STEPS :]
    loads = [max(layer["max_expert_load"] for layer in step["moe"].values()) for step in steps]
    return {
        "Job": name,
        "Steps counted": f"{steps[0]['step']} to {steps[-1]['step']}",
        "One read": f"{mean(not step['exact_dispatch'] for step in steps):.1%}",
        "Replayed": f"{mean(step['replayed'] for step in steps):.1%}",
        "Padding": f"{mean(step['dispatch_padding'] for step in steps):.1%}",
        "Resized": f"{mean(step['dispatch_resized'] for step in steps):.0%}",
        "Replays before": str(sum(step["replayed"] for step in lines[first:][:SETTLING_STEPS])),
        "Fullest expert": f"{mean(loads):.1f}x",
    }


def _rows(names: list[str], steps: int, after: int, scratch: Path) -> Iterator[Row]:
    for name in names:
        folder, settings = scratch / name, f"{JOBS[name]} checkpoint.interval={steps + after}"
        _train(folder, settings, f"--training.steps={steps}", "--training.callbacks=collapse")
        yield _row(name, folder, 0)
        _train(
            folder, settings, f"--training.steps={steps + after}", "--training.callbacks=recover"
        )
        yield _row(f"{name}, resumed from a collapse", folder, steps)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=positive, default=300, help="default: %(default)s")
    parser.add_argument(
        "--steps-after",
        type=positive,
        default=120,
        help="after the collapse (default: %(default)s)",
    )
    options = parser.parse_args(words)
    if min(options.steps, options.steps_after) <= SETTLING_STEPS:
        parser.error(f"the first {SETTLING_STEPS} steps are not counted, so a run needs more.")
    with tempfile.TemporaryDirectory() as scratch:
        print_rows(_rows(options.jobs, options.steps, options.steps_after, Path(scratch)))
    return 0
