"""Chooses each token's experts in one kernel, with the result of `routing.choose_experts`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops.triton import launch

TAKEN = tl.constexpr(-(2**31))
"""A key below that of every score."""


@triton.jit
def _keys(scores: tl.tensor):
    """Return integers in the order of the scores. As in a sort, a NaN is the highest."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    return tl.where(scores == scores, bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFF)


@triton.jit
def _best(keys: tl.tensor, places: tl.tensor, AXIS: tl.constexpr):
    """Return the lowest of the places that have the highest key."""
    is_highest = keys == tl.max(keys, AXIS, keep_dims=True)
    return tl.min(tl.where(is_highest, places, 0x7FFFFFFF), AXIS, keep_dims=True)


@triton.jit
def _within_best_groups(
    scores: tl.tensor,
    expert: tl.tensor,
    is_real: tl.tensor,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    GROUP_TOP: tl.constexpr,
):
    """Return the scores [tokens, groups, size], with minus infinity in the groups not kept."""
    keys = tl.where(is_real, _keys(scores), TAKEN)
    totals = tl.zeros((scores.shape[0], scores.shape[1], 1), tl.float32)
    for _ in tl.static_range(GROUP_TOP):
        is_best = expert == _best(keys, expert, 2)
        totals += tl.sum(tl.where(is_best, scores, 0.0), 2, keep_dims=True)
        keys = tl.where(is_best, TAKEN, keys)
    group = tl.arange(0, scores.shape[1])[None, :, None]
    group_keys = tl.where(group < GROUPS, _keys(totals), TAKEN)
    for _ in tl.static_range(KEPT):
        group_keys = tl.where(group == _best(group_keys, group, 1), TAKEN, group_keys)
    return tl.where(group_keys == TAKEN, scores, -float("inf"))


@triton.jit(do_not_specialize=["tokens"])
def choose_kernel(
    all_scores: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    SIZE_LANES: tl.constexpr,
    BM: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    group, member = (
        tl.arange(0, GROUP_LANES)[None, :, None],
        tl.arange(0, SIZE_LANES)[None, None, :],
    )
    expert, is_real = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    at = token[:, :, None] * (GROUPS * SIZE) + expert
    scores = tl.load(all_scores + at, is_real & (token[:, :, None] < tokens), 0.0).to(tl.float32)
    if KEPT < GROUPS:
        scores = _within_best_groups(scores, expert, is_real, GROUPS, KEPT, GROUP_TOP)
    keys = tl.reshape(tl.where(is_real, _keys(scores), TAKEN), (BM, GROUP_LANES * SIZE_LANES))
    lane = tl.arange(0, GROUP_LANES * SIZE_LANES)[None, :]
    for k in tl.static_range(TOP_K):
        best = _best(keys, lane, 1)
        chosen = best // SIZE_LANES * SIZE + best % SIZE_LANES
        tl.store(ids + token * TOP_K + k, chosen, mask=token < tokens)
        keys = tl.where(lane == best, TAKEN, keys)


def choose_experts(
    scores: Tensor, top_k: int, groups: int, groups_kept: int, group_top: int
) -> Tensor:
    if groups_kept >= groups:
        groups = groups_kept = 1
    size, tokens = scores.shape[-1] // groups, scores[..., 0].numel()
    group_lanes, size_lanes = triton.next_power_of_2(groups), triton.next_power_of_2(size)
    rows = launch.row_tile(max(1, 1024 // (group_lanes * size_lanes)), 0, scores)["BM"]
    ids = scores.new_empty(*scores.shape[:-1], top_k, dtype=torch.int64)
    constants = {"TOP_K": top_k, "GROUPS": groups, "SIZE": size, "KEPT": groups_kept}
    constants |= {"GROUP_TOP": group_top, "GROUP_LANES": group_lanes, "SIZE_LANES": size_lanes}
    arguments = scores.contiguous(), ids, tokens
    launch.run(choose_kernel, (triton.cdiv(tokens, rows),), arguments, constants | {"BM": rows})
    return ids
