"""Grouped matmuls over rows sorted by expert. They gather their tokens' rows as they load them."""

import triton
import triton.language as tl

from titanlite.ops.triton.loops import loaded_range
from titanlite.ops.triton.swiglu import activation, activation_backward

BAND = tl.constexpr(8)
"""Programs go down this many row tiles before moving across, so that they share weights in L2."""


@triton.jit
def _tile(
    ends: tl.tensor,
    experts: tl.tensor,
    across: tl.tensor,
    LANES: tl.constexpr,
    BM: tl.constexpr,
):
    """Return this program's expert, its rows, its column tile of `across`, and where the rows stop.

    The grid has room for a partial tile of every expert. Spare programs get the expert `experts`.
    """
    top, within = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    height = tl.minimum(tl.num_programs(0) // across - top, BAND)
    tile = top + within % height
    lane = tl.arange(0, LANES)
    stops = tl.load(ends + lane, mask=lane < experts, other=0)
    starts = tl.load(ends + lane - 1, mask=(lane > 0) & (lane < experts), other=0)
    tiles = (stops - starts + BM - 1) // BM
    through = tl.cumsum(tiles, 0)
    expert = tl.sum(((through <= tile) & (lane < experts)).to(tl.int32), 0)
    first = tl.sum(tl.where(lane == expert, starts + (tile - through + tiles) * BM, 0), 0)
    stop = tl.load(ends + expert, mask=expert < experts, other=0)
    return expert.to(tl.int64), first + tl.arange(0, BM), within // height, stop


@triton.jit
def _load_k(
    pointers: tl.tensor, left: tl.tensor, AXIS: tl.constexpr, K: tl.constexpr, BK: tl.constexpr
):
    """Load a tile with `left` of the contracted dimension to go, and zeros past its end."""
    if K % BK == 0:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, mask=tl.expand_dims(tl.arange(0, BK) < left, 1 - AXIS), other=0.0)
    return tile


@triton.jit
def _product(
    a: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Multiply the BM rows whose starts `a` points at by the BN columns whose tops `b` points at."""
    a, b = a[:, None] + tl.arange(0, BK)[None, :], b[None, :] + tl.arange(0, BK)[:, None] * b_stride
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(
            _load_k(a, K - k, 1, K, BK), _load_k(b, K - k, 0, K, BK), total, input_precision="ieee"
        )
        a += BK
        b += BK * b_stride
    return total


@triton.jit
def _halves(tile: tl.tensor):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _quarters(tile: tl.tensor):
    """Cut the columns in four. An epilogue on a whole tile at once would spill registers."""
    left, right = _halves(tile)
    first, second = _halves(left)
    third, fourth = _halves(right)
    return first, second, third, fourth


@triton.jit(do_not_specialize=["experts"])
def up_kernel(
    x: tl.tensor,
    tokens: tl.tensor,
    w13: tl.tensor,
    b13: tl.tensor,
    scores: tl.tensor,
    ends: tl.tensor,
    pre: tl.tensor,
    weighted: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    LIMIT: tl.constexpr,
    LANES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute pre = x[tokens] @ w13.T + b13, and weighted = SwiGLU(pre) * scores."""
    expert, rows, column_tile, stop = _tile(ends, experts, (N + BN - 1) // BN, LANES, BM)
    if expert == experts:
        return
    columns = column_tile * BN + tl.arange(0, BN)
    # Rows and columns past the edge read valid memory, and are never stored.
    token = tl.load(tokens + rows, mask=rows < stop, other=0).to(tl.int64)
    unit = expert * 2 * N + tl.where(columns < N, columns, 0)
    a = x + token[:, None] * K + tl.arange(0, BK)[None, :]
    b = w13 + unit[None, :] * K + tl.arange(0, BK)[:, None]
    gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        inputs = _load_k(a + k, K - k, 1, K, BK)
        gate = tl.dot(inputs, _load_k(b + k, K - k, 0, K, BK), gate, input_precision="ieee")
        up = tl.dot(inputs, _load_k(b + N * K + k, K - k, 0, K, BK), up, input_precision="ieee")

    row = rows.to(tl.int64)[:, None]
    score = tl.load(scores + rows, mask=rows < stop, other=0.0)[:, None]
    gates, ups = _quarters(gate), _quarters(up)
    for i in tl.static_range(4):
        column = (column_tile * BN + i * (BN // 4) + tl.arange(0, BN // 4))[None, :]
        inside = (rows < stop)[:, None] & (column < N)
        g, u = gates[i], ups[i]
        if b13 is not None:
            g += tl.load(b13 + expert * 2 * N + column, mask=column < N).to(tl.float32)
            u += tl.load(b13 + expert * 2 * N + N + column, mask=column < N).to(tl.float32)
        # Round first, so that backward recomputes exactly the same activation.
        g, u = g.to(pre.dtype.element_ty), u.to(pre.dtype.element_ty)
        tl.store(pre + row * 2 * N + column, g, mask=inside)
        tl.store(pre + row * 2 * N + N + column, u, mask=inside)
        value = activation(g.to(tl.float32), u.to(tl.float32), LIMIT)
        tl.store(weighted + row * N + column, value * score, mask=inside)


@triton.jit(do_not_specialize=["eights", "experts"])
def down_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    eights: tl.tensor,
    experts: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K: tl.constexpr,
    LANES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute out = inputs @ weight, for 8 * `eights` columns of a weight of any strides."""
    # A block's width follows the number of rows, so as a constant it would keep recompiling.
    N = eights * 8
    expert, rows, column_tile, stop = _tile(ends, experts, (N + BN - 1) // BN, LANES, BM)
    if expert == experts:
        return
    columns = column_tile * BN + tl.arange(0, BN)
    row = tl.where(rows < stop, rows, 0).to(tl.int64)
    total = _product(
        inputs + row * K,
        weight + expert * EXPERT_STRIDE + _wrap(columns, N) * N_STRIDE,
        K_STRIDE,
        K,
        BM,
        BN,
        BK,
    )
    tl.store(
        out + row[:, None] * N + columns[None, :],
        total,
        mask=(rows < stop)[:, None] & (columns < N)[None, :],
    )


@triton.jit
def _wrap(columns: tl.tensor, width: tl.tensor):
    """Fold columns past the edge back inside. Widths are multiples of 8, so loads stay 16 bytes."""
    return tl.max_contiguous(tl.multiple_of(columns % width, 8), 8)


@triton.jit(do_not_specialize=["experts"])
def back_kernel(
    grad: tl.tensor,
    tokens: tl.tensor,
    w2: tl.tensor,
    pre: tl.tensor,
    scores: tl.tensor,
    ends: tl.tensor,
    grad_pre: tl.tensor,
    weighted: tl.tensor,
    grad_scores: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    LIMIT: tl.constexpr,
    LANES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Turn grad[tokens] @ w2 into `grad_pre` and each column tile's part of the scores' gradient."""
    expert, rows, column_tile, stop = _tile(ends, experts, (N + BN - 1) // BN, LANES, BM)
    if expert == experts:
        return
    columns = column_tile * BN + tl.arange(0, BN)
    token = tl.load(tokens + rows, mask=rows < stop, other=0).to(tl.int64)
    total = _product(grad + token * K, w2 + expert * K * N + _wrap(columns, N), N, K, BM, BN, BK)

    row = rows.to(tl.int64)
    score = tl.load(scores + rows, mask=rows < stop, other=0.0)[:, None]
    grad_score = tl.zeros((BM,), tl.float32)
    quarters = _quarters(total)
    for i in tl.static_range(4):
        column = (column_tile * BN + i * (BN // 4) + tl.arange(0, BN // 4))[None, :]
        inside = (rows < stop)[:, None] & (column < N)
        at = row[:, None] * 2 * N + column
        gate = tl.load(pre + at, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(pre + at + N, mask=inside, other=0.0).to(tl.float32)
        value, grad_gate, grad_up = activation_backward(quarters[i] * score, gate, up, LIMIT)
        tl.store(weighted + row[:, None] * N + column, value * score, mask=inside)
        grad_score += tl.sum(quarters[i] * value, 1)
        tl.store(grad_pre + at, grad_gate, mask=inside)
        tl.store(grad_pre + at + N, grad_up, mask=inside)
    tl.store(grad_scores + row * tl.cdiv(N, BN) + column_tile, grad_score, mask=rows < stop)


@triton.jit
def weight_kernel(
    left: tl.tensor,
    right: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    GATHER_LEFT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute out[e] = left.T @ right over expert e's rows, with one side gathered by token."""
    expert = tl.program_id(1)
    start, stop = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    m = tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in loaded_range(start, stop, BK):
        rows = first + tl.arange(0, BK)
        token = tl.load(tokens + rows, mask=rows < stop, other=0)
        left_row = (token if GATHER_LEFT else rows).to(tl.int64)
        right_row = (rows if GATHER_LEFT else token).to(tl.int64)
        a = tl.load(
            left + left_row[None, :] * M + _wrap(m, M)[:, None],
            mask=(rows < stop)[None, :],
            other=0.0,
        )
        b = tl.load(
            right + right_row[:, None] * N + _wrap(n, N)[None, :],
            mask=(rows < stop)[:, None],
            other=0.0,
        )
        total = tl.dot(a, b, total, input_precision="ieee")
    at = (expert.to(tl.int64) * M + m)[:, None] * N + n[None, :]
    tl.store(out + at, total, mask=(m < M)[:, None] & (n < N)[None, :])
