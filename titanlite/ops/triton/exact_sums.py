"""`ops/exact_sums.py` in one pass over memory for each step, with the same bits."""

import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops import exact_sums
from titanlite.ops.triton import launch

ADD_BLOCK = 1024
UNIT = tl.constexpr(exact_sums.UNIT)
LIMB_BITS, LOW_BITS = tl.constexpr(exact_sums.LIMB_BITS), tl.constexpr(exact_sums.LOW_BITS)
NOT_FINITE, TOO_LARGE = tl.constexpr(exact_sums.NOT_FINITE), tl.constexpr(exact_sums.TOO_LARGE)
FIRST_WHOLE = tl.constexpr(2.0**23)
"""Every fp32 from here on is a whole number."""


@triton.jit
def add_kernel(
    total: tl.tensor,
    terms: tl.tensor,
    faults: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    units = tl.load(total + at, mask=inside, other=0)
    found = tl.zeros((BLOCK,), tl.int32)
    row = terms + at
    for _ in range(TERMS):
        value = tl.load(row, mask=inside, other=0.0).to(tl.float32)
        row += count
        is_exact, is_finite = tl.abs(value) < limit, tl.abs(value) < float("inf")
        found |= tl.where(is_exact, 0, tl.where(is_finite, 1 << TOO_LARGE, 1 << NOT_FINITE))
        size = tl.where(is_exact, tl.abs(value), 0.0) * (1 / UNIT)
        whole = tl.where(size < FIRST_WHOLE, size + FIRST_WHOLE - FIRST_WHOLE, size)
        units += tl.where(value < 0, -whole, whole).to(tl.int64)
    tl.store(total + at, units, mask=inside)
    for fault in tl.static_range(2):  # Programs that store here at once all store the same value.
        tl.store(faults + fault, 1.0, mask=tl.max(found & (1 << fault), 0) > 0)


@triton.jit
def _store_digits(digits: tl.tensor, products: tl.tensor):
    block_sum = tl.sum(products, 0)
    tl.store(digits, block_sum & ((1 << LOW_BITS) - 1))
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
    size, limb = tl.abs(units), (1 << LIMB_BITS) - 1
    a, b, c = size & limb, (size >> LIMB_BITS) & limb, size >> (2 * LIMB_BITS)
    digits += block * DIGITS
    _store_digits(digits, a * a)
    _store_digits(digits + 2, 2 * a * b)
    _store_digits(digits + 4, 2 * a * c + b * b)
    _store_digits(digits + 6, 2 * b * c)
    _store_digits(digits + 8, c * c)


def add_terms(total: Tensor, terms: Tensor, limit: float, faults: Tensor) -> None:
    arguments = total, terms.contiguous(), faults, len(total), limit
    constants = {"TERMS": len(terms), "BLOCK": ADD_BLOCK}
    launch.run(add_kernel, (triton.cdiv(len(total), ADD_BLOCK),), arguments, constants)


def read_total(total: Tensor, gradient: Tensor) -> Tensor:
    blocks, width = triton.cdiv(len(total), exact_sums.BLOCK), len(exact_sums.SQUARE_PLACES)
    digits = total.new_empty(blocks, width)
    constants = {"DIGITS": width, "BLOCK": exact_sums.BLOCK, "num_warps": 8}
    launch.run(read_kernel, (blocks,), (total, gradient, digits, len(total)), constants)
    return digits.sum(0)
