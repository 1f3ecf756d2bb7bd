"""The `saved` part: what a MoE layer keeps for backward at the real shapes, traced on meta."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import counting
from titanlite import load_config
from titanlite.models import resolve
from titanlite.nn.context import Context
from titanlite.nn.moe import MoE
from titanlite.ops.kernels import choose_kernels
from titanlite.train.trainee import balancing

MODELS = (("deepseek_v3", "16B"), ("gpt_oss", "20b"))
TOKENS = 8192


def measure(family: str, flavor: str) -> dict[str, Any]:
    config = load_config(None, [f"--model.name={family}", f"--model.flavor={flavor}"])
    shape = resolve(config.model)[1]
    with torch.device("meta"):
        moe = MoE(shape, 0, balancing(config)).bfloat16()
        x = torch.empty(1, TOKENS, shape.dim, dtype=torch.bfloat16, requires_grad=True)
    context = Context(choose_kernels(x.device, x.dtype, None))

    def kept(run: Callable[[], object], *counted_elsewhere: Tensor) -> int:
        return counting.total(counting.saved(run, lambda: [*moe.parameters(), *counted_elsewhere]))

    routing, _ = moe.router(x, context)
    shared = moe.shared_experts
    return {
        "tokens": TOKENS,
        "formula_bytes": 2 * TOKENS * shape.dim + 4 * TOKENS * shape.top_k * shape.moe_inter_dim,
        "experts_bytes": kept(lambda: moe.experts(x[0], *routing, None, context.kernels)),
        "router_bytes": kept(lambda: moe.router(x, context), x),
        "shared_bytes": 0 if shared is None else kept(lambda: shared(x), x),
    }
