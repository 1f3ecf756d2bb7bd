"""Kernels that make the experts' operands and store them in 8 bits. See `ops/quant/formats.py`.

A matmul needs its operands quantised along what it contracts. So the same values are wanted "by
rows" for a product with a weight, and "by columns", transposed, for a weight's gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from titanlite.ops.quant import formats
from titanlite.ops.triton.loops import loaded_range
from titanlite.ops.triton.row_kernels import gate_and_up, score_and_expert
from titanlite.ops.triton.swiglu import activation, activation_backward

E4M3_MAX = tl.constexpr(448.0)
MX_BLOCK = tl.constexpr(formats.MX_BLOCK)
RUN = tl.constexpr(16)
"""This many aligned rows always belong to one expert."""


class Stores(NamedTuple):
    """Where a kernel puts its values. What is not wanted is None."""

    high: Any = None
    """[rows, width], not quantised."""
    rows: Any = None
    row_scales: Any = None
    """Under tensorwise they are given. Otherwise the kernel writes them."""
    columns: Any = None
    """[rows / height, width, height]."""
    column_scales: Any = None
    """In FP8 they are given, as [experts, width]. In MXFP8 the kernel writes them."""
    peaks: Any = None
    """[runs, width]: each run's largest magnitudes, from which FP8's given scales follow."""


@triton.jit
def _rows(ends: tl.tensor, experts: tl.tensor, BM: tl.constexpr):
    """Return this program's first row, its rows, and where the last expert's end."""
    first = tl.program_id(0).to(tl.int64) * BM
    # Saying that the end is a whole run lets the compiler store a run of a column at once.
    return first, first + tl.arange(0, BM)[:, None], tl.load(ends + experts - 1) // RUN * RUN


@triton.jit
def _magnitude(values: tl.tensor):
    """A maximum would pass over a NaN, so it counts as infinite."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def _mx_scale(peak: tl.tensor):
    """Return the factor for a block, and its stored exponent, which is rounded up."""
    bits = tl.div_rn(peak, E4M3_MAX).to(tl.int32, bitcast=True)
    exponent = tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)
    factor = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    factor = tl.where(exponent == 0, 1.0, tl.where(exponent == 255, float("nan"), factor))
    return factor, exponent.to(tl.uint8)


@triton.jit
def _row_scale(
    out: tl.tensor, peaks: tl.tensor, row: tl.tensor, end: tl.tensor, RECIPE: tl.constexpr
):
    """Return each row's factor in FP8. Under rowwise it is a power of two."""
    scale = tl.zeros(row.shape, tl.float32)
    if out.rows is not None and RECIPE == "tensorwise":
        scale = tl.load(out.row_scales + row, mask=row < end, other=0.0)
    if out.rows is not None and RECIPE == "rowwise":
        exact = tl.div_rn(E4M3_MAX, tl.maximum(tl.max(peaks, 1), 1e-12))[:, None]
        scale = (exact.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(out.row_scales + row, scale, mask=row < end)
    return scale


@triton.jit
def _store_rows(
    out: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    RECIPE: tl.constexpr,
):
    BM: tl.constexpr = values.shape[0]
    BN: tl.constexpr = values.shape[1]
    if RECIPE == "mxfp8":
        blocks = tl.reshape(values, (BM, BN // MX_BLOCK, MX_BLOCK))
        factor, exponent = _mx_scale(tl.max(_magnitude(blocks), 2))
        scaled = tl.reshape(blocks * factor[:, :, None], (BM, BN))
        block = start // MX_BLOCK + tl.arange(0, BN // MX_BLOCK)[None, :]
        at = row * (STRIDE // MX_BLOCK) + OFFSET // MX_BLOCK + block
        tl.store(out.row_scales + at, exponent, mask=(row < end) & (block < WIDTH // MX_BLOCK))
    else:
        scaled = values * scale
    column = start + tl.arange(0, BN)[None, :]
    inside = (row < end) & (column < WIDTH)
    # The conversion rounds to the nearest, saturates, and keeps a NaN.
    tl.store(out.rows + row * STRIDE + OFFSET + column, scaled.to(tl.float8e4nv), mask=inside)


@triton.jit
def _store_columns(
    out: tl.tensor,
    values: tl.tensor,
    owners: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    RECIPE: tl.constexpr,
):
    BM: tl.constexpr = values.shape[0]
    BN: tl.constexpr = values.shape[1]
    SHARED: tl.constexpr = MX_BLOCK if RECIPE == "mxfp8" else RUN
    column = start + tl.arange(0, BN)[None, :]
    blocks = tl.reshape(values, (BM // SHARED, SHARED, BN))
    top = first + SHARED * tl.arange(0, BM // SHARED)[:, None]
    has_block = (top < end) & (column < WIDTH)
    if RECIPE == "mxfp8":
        factor, exponent = _mx_scale(tl.max(_magnitude(blocks), 1))
        at = (top // height * STRIDE + OFFSET + column) * height + top % height
        tl.store(out.column_scales + at // MX_BLOCK, exponent, mask=has_block)
    else:
        expert = tl.load(owners + top // RUN, mask=top < end, other=0).to(tl.int64)
        factor = tl.load(out.column_scales + expert * STRIDE + OFFSET + column, mask=has_block)
    data = tl.reshape(blocks * factor[:, None, :], (BM, BN)).to(tl.float8e4nv)
    row = first + tl.arange(0, BM)[:, None]
    place = (row // height * STRIDE + OFFSET + column) * height + row % height
    tl.store(out.columns + place, data, mask=(row < end) & (column < WIDTH))


@triton.jit
def _store(
    out: tl.tensor,
    values: tl.tensor,
    row_scale: tl.tensor,
    owners: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OFFSET: tl.constexpr,
    RECIPE: tl.constexpr,
):
    """Store a tile in each wanted form. It is part of `WIDTH` columns, at `OFFSET` of `STRIDE`."""
    BM: tl.constexpr = values.shape[0]
    BN: tl.constexpr = values.shape[1]
    row, column = first + tl.arange(0, BM)[:, None], start + tl.arange(0, BN)[None, :]
    if out.high is not None:
        inside = (row < end) & (column < WIDTH)
        tl.store(out.high + row * STRIDE + OFFSET + column, values, mask=inside)
    values = values.to(tl.float32)
    if out.peaks is not None:
        run = first // RUN + tl.arange(0, BM // RUN)[:, None]
        peaks = tl.max(tl.reshape(_magnitude(values), (BM // RUN, RUN, BN)), 1)
        has_run = (run < end // RUN) & (column < WIDTH)
        tl.store(out.peaks + run * STRIDE + OFFSET + column, peaks, mask=has_run)
    if out.rows is not None:
        _store_rows(out, values, row_scale, row, start, end, WIDTH, STRIDE, OFFSET, RECIPE)
    if out.columns is not None:
        _store_columns(
            out, values, owners, first, start, end, height, WIDTH, STRIDE, OFFSET, RECIPE
        )


@triton.jit(do_not_specialize=["experts"])
def gather_8_bits_kernel(
    source: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    owners: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    N: tl.constexpr,
    RECIPE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Store the row of `source` that `tokens` names, or zeros for -1. None names each in turn."""
    first, row, end = _rows(ends, experts, BM)
    token = tl.where(row < end, row, -1)
    if tokens is not None:
        token = tl.load(tokens + row, mask=row < end, other=-1).to(tl.int64)
    peaks = tl.zeros((BM, BN), tl.float32)
    if out.rows is not None and RECIPE == "rowwise":
        for start in range(0, N, BN):
            column = start + tl.arange(0, BN)[None, :]
            values = tl.load(source + token * stride + column, (token >= 0) & (column < N), 0.0)
            peaks = tl.maximum(peaks, _magnitude(values.to(tl.float32)))
    scale = _row_scale(out, peaks, row, end, RECIPE)
    for start in range(0, N, BN):
        column = start + tl.arange(0, BN)[None, :]
        values = tl.load(source + token * stride + column, (token >= 0) & (column < N), 0.0)
        _store(out, values, scale, owners, first, start, end, height, N, N, 0, RECIPE)


@triton.jit
def _weighted(
    pre: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    expert: tl.tensor,
    score: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Values are rounded to the compute dtype first, as they are on PyTorch's path."""
    gate, up = gate_and_up(pre, bias, row, expert, column, (row < end) & (column < N), N)
    return (activation(gate, up, LIMIT) * score).to(pre.dtype.element_ty)


@triton.jit(do_not_specialize=["experts"])
def activate_8_bits_kernel(
    pre: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    owners: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
    RECIPE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Store SwiGLU(pre + bias) * scores."""
    first, row, end = _rows(ends, experts, BM)
    score, expert = score_and_expert(row, row < end, pairs, slots, scores, ids)
    peaks = tl.zeros((BM, BN), tl.float32)
    if out.rows is not None and RECIPE == "rowwise":
        for start in range(0, N, BN):
            column = start + tl.arange(0, BN)[None, :]
            values = _weighted(pre, bias, row, expert, score, column, end, N, LIMIT)
            peaks = tl.maximum(peaks, _magnitude(values.to(tl.float32)))
    scale = _row_scale(out, peaks, row, end, RECIPE)
    for start in range(0, N, BN):
        column = start + tl.arange(0, BN)[None, :]
        values = _weighted(pre, bias, row, expert, score, column, end, N, LIMIT)
        _store(out, values, scale, owners, first, start, end, height, N, N, 0, RECIPE)


@triton.jit
def _slopes(
    grad: tl.tensor,
    pre: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    expert: tl.tensor,
    score: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Return the gradients of the gate and of up, the weighted activation, and the score's terms."""
    inside = (row < end) & (column < N)
    gate, up = gate_and_up(pre, bias, row, expert, column, inside, N)
    back = tl.load(grad + row * N + column, mask=inside, other=0.0).to(tl.float32)
    value, grad_gate, grad_up = activation_backward(back * score, gate, up, LIMIT)
    dtype: tl.constexpr = pre.dtype.element_ty
    return grad_gate.to(dtype), grad_up.to(dtype), (value * score).to(dtype), back * value


@triton.jit(do_not_specialize=["experts"])
def activate_backward_8_bits_kernel(
    grad: tl.tensor,
    pre: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    grad_scores: tl.tensor,
    grad_pre: tl.tensor,
    weighted: tl.tensor,
    owners: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
    RECIPE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """`grad_pre` and `weighted` are `Stores`. `weighted` is never wanted by rows here."""
    first, row, end = _rows(ends, experts, BM)
    score, expert = score_and_expert(row, row < end, pairs, slots, scores, ids)
    peaks = tl.zeros((BM, BN), tl.float32)
    if grad_pre.rows is not None and RECIPE == "rowwise":
        for start in range(0, N, BN):
            column = start + tl.arange(0, BN)[None, :]
            gate, up, _, _ = _slopes(grad, pre, bias, row, expert, score, column, end, N, LIMIT)
            peaks = tl.maximum(peaks, _magnitude(gate.to(tl.float32)))
            peaks = tl.maximum(peaks, _magnitude(up.to(tl.float32)))
    scale = _row_scale(grad_pre, peaks, row, end, RECIPE)
    overlap = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BN):
        column = start + tl.arange(0, BN)[None, :]
        gate, up, value, terms = _slopes(grad, pre, bias, row, expert, score, column, end, N, LIMIT)
        overlap += terms
        _store(grad_pre, gate, scale, owners, first, start, end, height, N, 2 * N, 0, RECIPE)
        _store(grad_pre, up, scale, owners, first, start, end, height, N, 2 * N, N, RECIPE)
        _store(weighted, value, scale, owners, first, start, end, height, N, N, 0, RECIPE)
    tl.store(grad_scores + row, tl.sum(overlap, 1)[:, None], mask=row < end)


@triton.jit
def peak_kernel(
    peaks: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Put the largest of expert e's runs' `peaks` in out[e]."""
    expert = tl.program_id(1)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0) // RUN
    stop = tl.load(ends + expert) // RUN
    column = tl.program_id(0) * BN + tl.arange(0, BN)
    largest = tl.zeros((BM, BN), tl.float32)
    for first in loaded_range(start, stop, BM):
        run = (first + tl.arange(0, BM)).to(tl.int64)[:, None]
        inside = (run < stop) & (column < N)[None, :]
        found = tl.load(peaks + run * N + column[None, :], mask=inside, other=0.0)
        largest = tl.maximum(largest, found.to(tl.float32))
    tl.store(out + expert.to(tl.int64) * N + column, tl.max(largest, 0), mask=column < N)
