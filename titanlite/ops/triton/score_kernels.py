"""Kernels over the routing's scores, which are small. Each stands for several launches of PyTorch's."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "width"])
def gates_kernel(
    ids: tl.tensor,
    scores: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill `gates` [tokens, width] with each token's score for each expert, or with zero."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, token, expert = at < count, at // width, at % width
    gate = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        is_chosen = inside & (tl.load(ids + token * TOP_K + k, mask=inside, other=-1) == expert)
        gate += tl.load(scores + token * TOP_K + k, mask=is_chosen, other=0.0)
    tl.store(gates + at, gate, mask=inside)


@triton.jit(do_not_specialize=["count", "experts"])
def score_gradient_kernel(
    by_row: tl.tensor,
    by_expert: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Give each pair its row's value, plus its token's for its expert. An absent pair gets zero."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + pair, mask=pair < count, other=0)
    is_here = (pair < count) & (slot < tl.load(ends + experts - 1))
    total = tl.load(by_row + slot, mask=is_here, other=0.0)
    if by_expert is not None:
        at = pair // TOP_K * experts + tl.load(ids + pair, mask=is_here, other=0)
        total += tl.load(by_expert + at, mask=is_here, other=0.0).to(tl.float32)
    tl.store(out + pair, total, mask=pair < count)
