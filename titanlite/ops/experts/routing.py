"""Chooses each token's experts."""

import torch
from torch import Tensor

from titanlite.ops.backends import needs_triton


def _best(scores: Tensor, count: int) -> Tensor:
    # topk breaks ties in no fixed way. A stable sort gives them to the lower index.
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


# This is a custom op so that activation checkpointing can keep its result: a recomputed score may
# differ in its last bit, and backward must use the experts that forward did.
@torch.library.custom_op("titanlite::choose_experts", mutates_args=())
def choose_experts(
    scores: Tensor, top_k: int, groups: int, groups_kept: int, group_top: int, backend: str = ""
) -> Tensor:
    """Return each token's `top_k` experts, from its best `groups_kept` of `groups` groups.

    A group scores the sum of its best `group_top` experts. `backend` is the experts', and does not
    change the result.
    """
    if needs_triton("experts", backend):
        from titanlite.ops.triton import choose

        return choose.choose_experts(scores, top_k, groups, groups_kept, group_top)
    if groups_kept < groups:
        grouped = scores.unflatten(-1, (groups, -1))
        kept = _best(grouped.topk(group_top, dim=-1).values.sum(-1), groups_kept)
        excluded = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(-1, kept, False)
        scores = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(-2)
    return _best(scores, top_k)


@choose_experts.register_fake
def _(scores: Tensor, top_k: int, *_: object) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], top_k), dtype=torch.int64)
