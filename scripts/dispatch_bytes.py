"""Bytes that expert parallelism sends for a token in one layer. docs/parallelism.md has the table.

Run it from the repository's root: python scripts/dispatch_bytes.py [--capacity-factor X]

It counts the forward pass, out and home, in bf16, leaving out the rows that stay on their rank.
Backward sends as much again. Routing is even: the real router chooses from random scores.
"""

import argparse
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from titanlite import load_config  # noqa: E402
from titanlite.config.schema import Parallelism  # noqa: E402
from titanlite.models import resolve  # noqa: E402
from titanlite.nn.router import route  # noqa: E402
from titanlite.nn.shape import Shape  # noqa: E402
from titanlite.parallel.expert import AllToAll, visit_chance  # noqa: E402

CONFIGS = ("deepseek_v3_16b", "gpt_oss_120b", "deepseek_v3_671b")
DEGREES = (4, 8, 32)


def bytes_per_token(shape: Shape, tokens: int, peers: int, factor: float) -> dict[str, float]:
    scores = torch.rand(tokens, shape.num_experts, generator=torch.Generator().manual_seed(0))
    experts = route(scores, torch.zeros(shape.num_experts), shape).experts
    local_experts = shape.num_experts // peers
    visits = torch.zeros(tokens, peers).scatter_(1, experts // local_experts, 1.0).sum().item()
    dispatcher = AllToAll("", peers, 0, local_experts, visit_chance(shape, peers), factor)
    room, _ = dispatcher.capacities(tokens, shape.top_k)

    row = 2 * shape.dim * torch.bfloat16.itemsize
    choices = 2 * shape.top_k * torch.float32.itemsize  # Its scores and ids go out with it.
    leaving = (peers - 1) / peers
    return {
        "plain": leaving * shape.top_k * row,
        "exact": leaving * visits / tokens * (row + choices),
        "static": leaving * peers * room / tokens * (row + choices),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Parallelism().expert_capacity_factor
    parser.add_argument("--capacity-factor", type=float, default=default)
    factor = parser.parse_args().capacity_factor
    print("| Model | Degree | Per expert, KiB | `exact`, KiB | `static`, KiB | Of which padding |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in CONFIGS:
        config = load_config(ROOT / "train_configs" / f"{name}.toml", [])
        tokens = config.training.local_batch_size * config.training.seq_len
        for degree in DEGREES:
            sizes = bytes_per_token(resolve(config.model)[1], tokens, degree, factor)
            plain, exact, static = (size / 1024 for size in sizes.values())
            print(
                f"| {config.model.flavor} | {degree} | {plain:.1f} "
                f"| {exact:.1f} ({exact / plain:.2f}x) | {static:.1f} ({static / plain:.2f}x) "
                f"| {1 - exact / static:.0%} |"
            )


if __name__ == "__main__":
    main()
