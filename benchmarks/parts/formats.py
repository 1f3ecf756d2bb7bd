"""Trains one small MoE in high precision and in each 8-bit format, and compares validation losses.

It exits with 1 if a format ends more than 2% from the baseline. Finished runs in the folder are
reused. docs/quantization.md has the figures.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.arguments import OVERRIDES
from benchmarks.markdown import print_rows
from benchmarks.processes import logged_steps
from titanlite.cli import main as titanlite

LIMIT = 0.02
JOB = [
    "--model.name=gpt_oss",
    "--model.args.dim=64",
    "--model.args.n_layers=2",
    "--model.args.head_dim=16",
    "--model.args.moe_inter_dim=64",
    "--model.args.num_experts=4",
    "--model.args.top_k=2",
    "--training.mixed_precision_param=bfloat16",
    "--training.local_batch_size=8",
    "--training.seq_len=64",
    "--training.steps=300",
    "--validation.local_batch_size=16",
    "--validation.seq_len=64",
    "--validation.freq=300",
    "--checkpoint.interval=300",
    "--metrics.no-enable-tensorboard",
    "--job.sample_prompt=None",
    "--debug.seed=0",
    "--debug.deterministic",
]


def float8(recipe: str) -> list[str]:
    return [
        "--model.converters=quantize.linear.float8,quantize.grouped_mm.float8",
        f"--quantize.linear.float8.recipe_name={recipe}",
        f"--quantize.grouped_mm.float8.recipe_name={recipe}",
    ]


FORMATS = {
    "baseline": [],
    "mxfp8": ["--model.converters=quantize.linear.mx,quantize.grouped_mm.mx"],
    "rowwise": float8("rowwise"),
    "tensorwise": float8("tensorwise"),
}


def validation_loss(folder: Path, flags: list[str]) -> float:
    if status := titanlite(["train", *JOB, f"--job.dump_folder={folder}", *flags]):
        sys.exit(status)
    lines = logged_steps(folder)
    return [line["validation_loss"] for line in lines if "validation_loss" in line][-1]


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    help = "the folder for the runs (default: %(default)s)"
    parser.add_argument("--out", type=Path, default=Path("outputs/formats"), help=help)
    args, overrides = parser.parse_known_args(words)
    losses = {
        name: validation_loss(args.out / name, [*flags, *overrides])
        for name, flags in FORMATS.items()
    }
    gaps = {name: loss / losses["baseline"] - 1 for name, loss in losses.items()}
    print_rows(
        {"Format": name, "Validation loss": f"{loss:.4f}", "Gap": f"{gaps[name]:+.2%}"}
        for name, loss in losses.items()
    )
    return int(not all(abs(gap) <= LIMIT for gap in gaps.values()))
