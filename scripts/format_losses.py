"""Trains one small MoE in high precision and in each 8-bit format, and compares validation losses.

python scripts/format_losses.py [--out DIR] [OVERRIDE ...]

Exits with 1 if a format ends more than 2% from the baseline. Finished runs in DIR are reused.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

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
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["validation_loss"] for line in lines if "validation_loss" in line][-1]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/formats"), help="for the runs")
    args, overrides = parser.parse_known_args()
    losses = {
        name: validation_loss(args.out / name, [*flags, *overrides])
        for name, flags in FORMATS.items()
    }
    gaps = {name: loss / losses["baseline"] - 1 for name, loss in losses.items()}
    print("| Format | Validation loss | Gap |\n|---|---|---|")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.4f} | {gaps[name]:+.2%} |")
    return int(not all(abs(gap) <= LIMIT for gap in gaps.values()))


if __name__ == "__main__":
    sys.exit(main())
