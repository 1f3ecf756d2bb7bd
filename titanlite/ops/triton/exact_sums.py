"""`ops/exact_sums.py` in one pass over memory for each step, with the same bits."""

import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops import exact_sums
from titanlite.ops.triton import launch
from titanlite.ops.triton.loops import loaded_range

ADD_BLOCK = 1024
UNIT = tl.constexpr(exact_sums.UNIT)
LIMB_BITS, LOW_BITS = tl.constexpr(exact_sums.LIMB_BITS), tl.constexpr(exact_sums.LOW_BITS)
LIMB_MASK, LOW_MASK = (
    tl.constexpr(2**exact_sums.LIMB_BITS - 1),
    tl.constexpr(2**exact_sums.LOW_BITS - 1),
)
NOT_FINITE, TOO_LARGE = tl.constexpr(exact_sums.NOT_FINITE), tl.constexpr(exact_sums.TOO_LARGE)
FIRST_WHOLE = tl.constexpr(2.0**23)
"""Every fp32 from here on is a whole number."""


# One binary serves any number of ranks, so the start-up check runs the one that trains.
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["faults"])
def add_kernel(
    total: tl.tensor,
    terms: tl.tensor,
    faults: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    units = tl.load(total + at, mask=inside, other=0)
    largest = tl.zeros((BLOCK,), tl.float32)
    not_finite = tl.zeros((BLOCK,), tl.int32)
    row = terms + at
    for _ in loaded_range(0, rows, 1):
        value = tl.load(row, mask=inside, other=0.0).to(tl.float32)
        row += count
        size = tl.abs(value)
        is_finite = size < float("inf")
        not_finite = tl.where(is_finite, not_finite, 1)
        largest = tl.maximum(largest, tl.where(is_finite, size, 0.0))
        size = tl.where(size < limit, size, 0.0) * (1 / UNIT)
        whole = tl.where(size < FIRST_WHOLE, size + FIRST_WHOLE - FIRST_WHOLE, size)
        units += tl.where(value < 0, -whole, whole).to(tl.int64)
    tl.store(total + at, units, mask=inside)
    # Programs that store here at once all store the same value.
    tl.store(faults + NOT_FINITE, 1.0, mask=tl.max(not_finite, 0) > 0)
    tl.store(faults + TOO_LARGE, 1.0, mask=tl.max(largest, 0) >= limit)


@triton.jit
def _store_digits(digits: tl.tensor, products: tl.tensor):
    block_sum = tl.sum(products, 0)
    tl.store(digits, block_sum & LOW_MASK)
    tl.store(digits + 1, block_sum >> LOW_BITS)


@triton.jit
def read_kernel(
    total: tl.tensor,
    gradient: tl.tensor,
    digits: tl.tensor,
    count: tl.tensor,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    units = tl.load(total + at, mask=at < count, other=0)
    tl.store(gradient + at, units.to(tl.float32) * UNIT, mask=at < count)
    size = tl.abs(units)
    a, b, c = size & LIMB_MASK, (size >> LIMB_BITS) & LIMB_MASK, size >> LIMB_BITS >> LIMB_BITS
    digits += block * DIGITS
    _store_digits(digits, a * a)
    _store_digits(digits + 2, 2 * a * b)
    _store_digits(digits + 4, 2 * a * c + b * b)
    _store_digits(digits + 6, 2 * b * c)
    _store_digits(digits + 8, c * c)


def add_terms(total: Tensor, terms: Tensor, limit: float, faults: Tensor) -> None:
    arguments = total, terms.contiguous(), faults, len(terms), len(total), limit
    launch.run(add_kernel, (triton.cdiv(len(total), ADD_BLOCK),), arguments, {"BLOCK": ADD_BLOCK})


def read_total(total: Tensor, gradient: Tensor) -> Tensor:
    blocks, width = triton.cdiv(len(total), exact_sums.BLOCK), len(exact_sums.SQUARE_PLACES)
    digits = total.new_empty(blocks, width)
    constants = {"DIGITS": width, "BLOCK": exact_sums.BLOCK, "num_warps": 8}
    launch.run(read_kernel, (blocks,), (total, gradient, digits, len(total)), constants)
    return digits.sum(0)
