"""The sums over a token's rows and over an expert's rows."""

import triton
import triton.language as tl

from titanlite.ops.triton.loops import loaded_range


@triton.jit(do_not_specialize=["tokens", "units", "experts"])
def combine_kernel(
    rows: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    units: tl.tensor,
    experts: tl.tensor,
    UNIT: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Sum token t's rows, which already carry their scores, into out[t].

    It reads only the slots that are `present`, or without that, those before the last of `ends`.
    """
    width = units * UNIT  # The compiler then knows how rows are aligned.
    token = (tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    inside = (token < tokens) & (columns < width)
    total = tl.zeros((BM, BN), tl.float32)
    for k in tl.static_range(TOP_K):
        slot = tl.load(slots + token * TOP_K + k, mask=token < tokens, other=0).to(tl.int64)
        if present is None:
            is_read = slot < tl.load(ends + experts - 1)
        else:
            is_read = tl.load(present + token * TOP_K + k, mask=token < tokens, other=0) != 0
        row = tl.load(rows + slot * width + columns, mask=inside & is_read, other=0.0)
        total += row.to(tl.float32)
    tl.store(out + token * OUT_STRIDE + columns, total, mask=inside)


@triton.jit
def bias_kernel(
    rows: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Sum expert e's rows into out[e]."""
    expert = tl.program_id(1)
    start, stop = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in loaded_range(start, stop, BM):
        row = (first + tl.arange(0, BM)).to(tl.int64)[:, None]
        total += tl.load(
            rows + row * N + columns[None, :], mask=(row < stop) & (columns < N)[None, :], other=0.0
        ).to(tl.float32)
    tl.store(out + expert.to(tl.int64) * N + columns, tl.sum(total, 0), mask=columns < N)
