"""`ops/rounding.py` in one pass over memory, with the same bits."""

import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops import rounding
from titanlite.ops.triton import launch

BLOCK = 1024
FIRST, SECOND = map(tl.constexpr, rounding.MULTIPLIERS)
PLACE_MASK = tl.constexpr(rounding.PLACE_MASK)


@triton.jit
def rounded(bits: tl.tensor, at: tl.tensor, first: tl.tensor, run: tl.tensor, gap: tl.tensor):
    """Map the int32 bits of the fp32 values `at` some places to the int16 bits of bf16."""
    place = at + first
    if gap is not None:
        place += at // run * gap
    x = (place & PLACE_MASK).to(tl.uint32)
    x = (x ^ (x >> 16)) * FIRST
    x = (x ^ (x >> 15)) * SECOND
    noise = ((x ^ (x >> 15)) & 0xFFFF).to(tl.int32)
    return ((bits + noise) >> 16).to(tl.int16)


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
    values = tl.load(bits + at, mask=at < count, other=0)
    tl.store(halves + at, rounded(values, at, first, run, gap), mask=at < count)


def arguments_of(noise: rounding.Noise) -> tuple[int, int, int | None]:
    """Most shards are one run, and need no division."""
    return noise.first & rounding.PLACE_MASK, noise.run, noise.stride - noise.run or None


def round_into(halves: Tensor, bits: Tensor, noise: rounding.Noise) -> None:
    arguments = halves, bits, len(bits), *arguments_of(noise)
    launch.run(round_kernel, (triton.cdiv(len(bits), BLOCK),), arguments, {"BLOCK": BLOCK})
