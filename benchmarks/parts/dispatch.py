"""Counts the bytes that expert parallelism sends for a token in one layer.

It counts the forward pass, out and home, in bf16, leaving out the rows that stay on their rank.
Backward sends as much again. Routing is even: the real router chooses from random scores.
docs/parallelism.md has the table.
"""

import argparse
import math
from collections.abc import Iterator

import torch

from benchmarks import ROOT
from benchmarks.markdown import Row, print_rows
from titanlite import load_config
from titanlite.config.schema import Parallelism
from titanlite.models import resolve
from titanlite.nn.config import ModelConfig
from titanlite.ops.experts.routing import choose_experts
from titanlite.parallel.expert_parallel import AllToAllDispatcher, visit_chance

CONFIGS = ("deepseek_v3_16b", "gpt_oss_120b", "deepseek_v3_671b")
DEGREES = (4, 8, 32)


def bytes_per_token(shape: ModelConfig, tokens: int, peers: int, factor: float) -> dict[str, float]:
    scores = torch.rand(tokens, shape.num_experts, generator=torch.Generator().manual_seed(0))
    groups = shape.num_expert_groups, shape.num_limited_groups, shape.group_top
    experts = choose_experts(scores, shape.top_k, *groups)
    local_experts = shape.num_experts // peers
    visits = torch.zeros(tokens, peers).scatter_(1, experts // local_experts, 1.0).sum().item()
    dispatcher = AllToAllDispatcher("", peers, 0, local_experts, visit_chance(shape, peers), factor)
    room, _ = dispatcher.capacities(tokens, shape.top_k)

    row = 2 * shape.dim * torch.bfloat16.itemsize
    choices = 2 * shape.top_k * torch.float32.itemsize  # A token's scores and ids go with it.
    leaving = (peers - 1) / peers
    return {
        "plain": leaving * shape.top_k * row,
        "exact": leaving * visits / tokens * (row + choices),
        "static": leaving * peers * room / tokens * (row + choices),
    }


def _rows(factor: float) -> Iterator[Row]:
    for name in CONFIGS:
        config = load_config(ROOT / "train_configs" / f"{name}.toml", [])
        tokens = config.training.local_batch_size * config.training.seq_len
        for degree in DEGREES:
            sizes = bytes_per_token(resolve(config)[1], tokens, degree, factor)
            plain, exact, static = (size / 1024 for size in sizes.values())
            yield {
                "Model": config.model.flavor,
                "Degree": str(degree),
                "Per expert, KiB": f"{plain:.1f}",
                "`exact`, KiB": f"{exact:.1f} ({exact / plain:.2f}x)",
                "`static`, KiB": f"{static:.1f} ({static / plain:.2f}x)",
                "Of which padding": f"{1 - exact / static:.0%}",
            }


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    default = Parallelism().expert_capacity_factor
    parser.add_argument(
        "--capacity-factor", type=float, default=default, help="default: %(default)s"
    )
    factor = parser.parse_args(words).capacity_factor
    if not 0 < factor < math.inf:
        parser.error(f"--capacity-factor {factor} should be a number above 0.")
    print_rows(_rows(factor))
    return 0
