"""Kernels over the experts' sorted rows. None reads or writes a row past the last expert's."""

import triton
import triton.language as tl

from titanlite.ops.triton.swiglu import activation, activation_backward


@triton.jit
def _rows(first: tl.tensor, stop: tl.tensor, last_end: tl.tensor, BM: tl.constexpr):
    """Return this program's rows of the block from `first` to `stop`, and which are in use."""
    row = first + tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    return row, row < tl.minimum(stop, tl.load(last_end))


@triton.jit
def score_and_expert(
    row: tl.tensor,
    in_use: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
):
    """A blank row gets a score of zero, so any expert's bias will do for it."""
    pair = tl.load(pairs + row, mask=in_use, other=0)
    is_real = in_use & (tl.load(slots + pair) == row)
    score = tl.load(scores + pair, mask=is_real, other=0.0)
    return score, tl.load(ids + pair, mask=is_real, other=0)


@triton.jit
def gate_and_up(
    pre: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    N: tl.constexpr,
):
    gate = tl.load(pre + row * 2 * N + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(pre + row * 2 * N + N + column, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        gate += tl.load(bias + expert * 2 * N + column, mask=inside, other=0.0).to(tl.float32)
        up += tl.load(bias + expert * 2 * N + N + column, mask=inside, other=0.0).to(tl.float32)
    return gate, up


@triton.jit(do_not_specialize=["first", "stop", "top_k", "experts"])
def gather_kernel(
    source: tl.tensor,
    pairs: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Copy each row's token from `source`. `out` starts at the row `first`."""
    row, in_use = _rows(first, stop, ends + experts - 1, BM)
    token = (tl.load(pairs + row, mask=in_use, other=0) // top_k).to(tl.int64)
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    inside = in_use & (column < width)
    values = tl.load(source + token * stride + column, mask=inside)
    tl.store(out + (row - first) * width + column, values, mask=inside)


@triton.jit(do_not_specialize=["stop", "experts"])
def activate_kernel(
    pre: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    ends: tl.tensor,
    weighted: tl.tensor,
    stop: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Compute weighted = SwiGLU(pre + bias) * scores. Backward adds the bias again."""
    row, in_use = _rows(0, stop, ends + experts - 1, BM)
    score, expert = score_and_expert(row, in_use, pairs, slots, scores, ids)
    for start in range(0, N, BN):
        column = start + tl.arange(0, BN)[None, :]
        inside = in_use & (column < N)
        gate, up = gate_and_up(pre, bias, row, expert, column, inside, N)
        tl.store(weighted + row * N + column, activation(gate, up, LIMIT) * score, mask=inside)


@triton.jit
def _tile_of_one_expert(
    ends: tl.tensor, tile_ends: tl.tensor, experts: tl.tensor, LANES: tl.constexpr, BM: tl.constexpr
):
    """Return this program's expert, its rows, and which are in use. Spare programs have none.

    `tile_ends` gets where each expert's programs end.
    """
    tile, lane = tl.program_id(0), tl.arange(0, LANES)
    stops = tl.load(ends + lane, mask=lane < experts, other=0)
    starts = tl.load(ends + lane - 1, mask=(lane > 0) & (lane < experts), other=0)
    tiles = (stops - starts + BM - 1) // BM
    through = tl.cumsum(tiles, 0)
    if tile_ends is not None and tile == 0:
        tl.store(tile_ends + lane, through, mask=lane < experts)
    expert = tl.sum(((through <= tile) & (lane < experts)).to(tl.int32), 0)
    first = tl.sum(tl.where(lane == expert, starts + (tile - through + tiles) * BM, 0), 0)
    row = (first + tl.arange(0, BM)[:, None]).to(tl.int64)
    return expert.to(tl.int64), row, row < tl.load(ends + expert, mask=expert < experts, other=0)


@triton.jit(do_not_specialize=["first", "experts"])
def activate_backward_kernel(
    grad: tl.tensor,
    pre: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    ends: tl.tensor,
    grad_pre: tl.tensor,
    weighted: tl.tensor,
    grad_scores: tl.tensor,
    bias_sums: tl.tensor,
    tile_ends: tl.tensor,
    first: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
    LANES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Fill the three results. `grad`, `grad_scores` and `ends` count from the row `first`.

    `bias_sums` gets a row for each program: the sum of its rows of `grad_pre`.
    """
    expert, row, in_use = _tile_of_one_expert(ends, tile_ends, experts, LANES, BM)
    row += first
    score, _ = score_and_expert(row, in_use, pairs, slots, scores, ids)
    overlap = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BN):
        column = start + tl.arange(0, BN)[None, :]
        inside = in_use & (column < N)
        gate, up = gate_and_up(pre, bias, row, expert, column, inside, N)
        back = tl.load(grad + (row - first) * N + column, mask=inside, other=0.0).to(tl.float32)
        value, grad_gate, grad_up = activation_backward(back * score, gate, up, LIMIT)
        overlap += back * value
        tl.store(weighted + row * N + column, value * score, mask=inside)
        tl.store(grad_pre + row * 2 * N + column, grad_gate, mask=inside)
        tl.store(grad_pre + row * 2 * N + N + column, grad_up, mask=inside)
        if bias_sums is not None:
            sums = bias_sums + tl.program_id(0).to(tl.int64) * 2 * N + column
            tl.store(sums, tl.sum(grad_gate, 0, keep_dims=True), mask=column < N)
            tl.store(sums + N, tl.sum(grad_up, 0, keep_dims=True), mask=column < N)
    tl.store(grad_scores + row - first, tl.sum(overlap, 1)[:, None], mask=in_use)
