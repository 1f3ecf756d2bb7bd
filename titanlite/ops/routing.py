"""Choosing experts, and the penalties that keep the choice balanced."""

from typing import Any

import torch
from torch import Tensor


def _best(scores: Tensor, count: int) -> Tensor:
    # topk breaks ties in no fixed way. A stable sort gives them to the lower index.
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


# A custom op, so that activation checkpointing can keep its result: a recomputed score may differ
# in its last bit, and backward must use the experts that forward did.
@torch.library.custom_op("titanlite::choose_experts", mutates_args=())
def choose_experts(
    scores: Tensor, top_k: int, groups: int, groups_kept: int, group_top: int
) -> Tensor:
    """Return each token's `top_k` experts, from its best `groups_kept` of `groups` groups.

    A group scores the sum of its best `group_top` experts.
    """
    if groups_kept < groups:
        grouped = scores.unflatten(-1, (groups, -1))
        kept = _best(grouped.topk(group_top, dim=-1).values.sum(-1), groups_kept)
        excluded = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(-1, kept, False)
        scores = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(-2)
    return _best(scores, top_k)


@choose_experts.register_fake
def _(scores: Tensor, top_k: int, *_: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], top_k), dtype=torch.int64)


class _WithPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, penalty: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


def with_penalty(x: Tensor, penalty: Tensor) -> Tensor:
    """Return `x`. A backward pass through it also minimises `penalty`, with weight 1.

    So a layer's penalty need not travel to the loss, which may be on another pipeline stage.
    """
    return _WithPenalty.apply(x, penalty)
