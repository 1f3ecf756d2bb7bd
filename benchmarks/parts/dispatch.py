"""Counts the bytes that expert parallelism sends for a token in one layer.

It counts the forward pass, out and home, in bf16, leaving out the rows that stay on their rank.
Backward sends as much again. Routing is even: the real router chooses from random scores. Nodes have
eight ranks. docs/parallelism.md has the table.
"""

import argparse

import numpy as np
import torch

from benchmarks import ROOT
from benchmarks.markdown import Row, print_rows
from titanlite import load_config
from titanlite.config.schema import Config
from titanlite.models import resolve
from titanlite.nn.config import ModelConfig
from titanlite.ops.experts.routing import choose_experts
from titanlite.parallel.experts.capacities import Capacities
from titanlite.parallel.experts.sizes import SENT, Routes, routes_of

CONFIGS = ("deepseek_v3_16b", "gpt_oss_120b", "deepseek_v3_671b")
DEGREES = (8, 32)
RANKS_PER_NODE = 8
MEASURED_PADDING = 0.25
"""What `python -m benchmarks routing` finds for the DeepSeek shape, rounded up."""


def visit_share(shape: ModelConfig, places: int) -> float:
    """Return the share of the tokens that go to each of that many ranks or nodes."""
    scores = torch.rand(2**14, shape.num_experts, generator=torch.Generator().manual_seed(0))
    groups = shape.num_expert_groups, shape.num_limited_groups, shape.group_top
    chosen = choose_experts(scores, shape.top_k, *groups) * places // shape.num_experts
    return torch.zeros(len(scores), places).scatter_(1, chosen, 1.0).mean().item()


def settled_room(routes: Routes, share: float) -> float:
    """Return the rows for each place, per token, once the capacities have followed such loads."""
    capacities, places = Capacities(routes, 1), routes.peers[0]
    draws = np.random.default_rng(0).binomial(routes.tokens, share, (50, routes.ranks, places))
    for sent in draws:
        load = routes.room(1)
        load[SENT, :places] = sent.max(0)
        capacities.follow(load[None])
    return capacities.tables[0, SENT, :places].mean() / routes.tokens


def _row(config: Config, degree: int, padding: float) -> Row:
    shape, tokens = resolve(config)[1], config.training.seq_len
    routes = routes_of(shape, degree, degree // RANKS_PER_NODE, tokens, 1.5)
    places = routes.peers[0]
    share = visit_share(shape, places)
    rooms = {
        "No padding": share,
        "Settled": settled_room(routes, share),
        f"{padding:.0%} padding": min(1, share / (1 - padding)),  # No buffer exceeds all tokens.
    }
    row = 2 * shape.dim * torch.bfloat16.itemsize
    choices = shape.top_k * (torch.int64.itemsize + torch.float32.itemsize)
    plain = (places - 1) / places * shape.top_k * row
    return {
        "Model": config.model.flavor,
        "Degree": str(degree),
        "Between": "ranks" if places == degree else "nodes",
        "Plain, KiB": f"{plain / 1024:.1f}",
        **{n: f"{(places - 1) * room * (row + choices) / plain:.3f}x" for n, room in rooms.items()},
    }


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    help = "its share of the rows (default: %(default)s)"
    parser.add_argument("--padding", type=float, default=MEASURED_PADDING, help=help)
    padding = parser.parse_args(words).padding
    if not 0 <= padding < 1:
        parser.error(f"--padding {padding} should be at least 0, and less than 1.")
    configs = [load_config(ROOT / "train_configs" / f"{name}.toml", []) for name in CONFIGS]
    print_rows(_row(config, degree, padding) for config in configs for degree in DEGREES)
    return 0
