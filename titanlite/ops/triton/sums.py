"""The sums over a token's rows and over an expert's rows."""

import triton
import triton.language as tl


@triton.jit
def combine_kernel(
    rows: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BN: tl.constexpr,
):
    """out[t] is the sum of token t's rows, which already carry their scores. Padding is not read."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    used = tl.load(ends + EXPERTS - 1)
    total = tl.zeros((BN,), tl.float32)
    for k in range(TOP_K):
        slot = tl.load(slots + token * TOP_K + k).to(tl.int64)
        total += tl.load(
            rows + slot * N + columns, mask=(columns < N) & (slot < used), other=0.0
        ).to(tl.float32)
    tl.store(out + token * out_stride + columns, total, mask=columns < N)


@triton.jit
def bias_kernel(
    rows: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """out[e] is the sum of expert e's rows."""
    expert = tl.program_id(1)
    start, stop = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(start, stop, BM):
        row = (first + tl.arange(0, BM)).to(tl.int64)[:, None]
        total += tl.load(
            rows + row * N + columns[None, :], mask=(row < stop) & (columns < N)[None, :], other=0.0
        ).to(tl.float32)
    tl.store(out + expert * N + columns, tl.sum(total, 0), mask=columns < N)
