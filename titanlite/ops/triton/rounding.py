"""`ops/rounding.py` in one pass over memory, with the same bits."""

import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops import rounding
from titanlite.ops.triton import launch

BLOCK = 1024
FIRST, SECOND = map(tl.constexpr, rounding.MULTIPLIERS)
PLACE_MASK = tl.constexpr(rounding.PLACE_MASK)


@triton.jit(do_not_specialize=["first"])
def round_kernel(
    halves: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    run: tl.tensor,
    gap: tl.tensor,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = at + first
    if gap is not None:
        place += at // run * gap
    x = (place & PLACE_MASK).to(tl.uint32)
    x = (x ^ (x >> 16)) * FIRST
    x = (x ^ (x >> 15)) * SECOND
    noise = ((x ^ (x >> 15)) & 0xFFFF).to(tl.int32)
    value = tl.load(bits + at, mask=at < count, other=0)
    tl.store(halves + at, ((value + noise) >> 16).to(tl.int16), mask=at < count)


def round_into(halves: Tensor, bits: Tensor, noise: rounding.Noise) -> None:
    gap = noise.stride - noise.run or None  # Most shards are one run, and need no division.
    arguments = halves, bits, len(bits), noise.first, noise.run, gap
    launch.run(round_kernel, (triton.cdiv(len(bits), BLOCK),), arguments, {"BLOCK": BLOCK})
