"""Sums that round nothing, and so have the same bits in any order.

A gradient is a sum of terms. Each term is rounded to a whole number of `UNIT`s, and those are added
as 64-bit integers. Other numbers travel as digits: whole numbers in fp64, small enough that any sum
of them is exact. Only the host puts digits together again.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.backends import needs_triton

UNIT = 2.0**-50
RANGE = 2.0**12
"""The bound on a sum. An int64 holds twice as much, which a tied weight's two uses may need."""
NOT_FINITE, TOO_LARGE = 0, 1
"""The places in a `faults` tensor."""

# A sum is squared as three limbs of 21 bits. A block's products then add up within an int64, and
# that is cut in two digits, which leave room for the 2**24 blocks of a whole weight.
LIMB_BITS, BLOCK, LOW_BITS = 21, 4096, 28
SQUARE_PLACES = [UNIT**2 * 2.0 ** (LIMB_BITS * k + low) for k in range(5) for low in (0, LOW_BITS)]

# Twelve digits of 24 bits hold any fp32, and leave room for 2**29 terms.
DIGIT_BITS, LEAST_EXPONENT = 24, -149
DIGIT_PLACES = [2.0 ** (LEAST_EXPONENT + DIGIT_BITS * k) for k in range(12)]

CHUNK = 2**22
"""PyTorch's operators take this many elements at a time, so that their temporaries stay small."""


def term_limit(terms: int) -> float:
    """Return the size that each of this many terms must stay below. It is a power of two."""
    return RANGE / (1 << (terms - 1).bit_length())


def add_terms(total: Tensor, terms: Tensor, limit: float, faults: Tensor, backend: str) -> None:
    """Add each row of `terms` [count, n] to the int64 `total` [n]. `backend` is the update's.

    An element that is not finite, or not below `limit`, counts as zero and sets its fault to 1.
    """
    if needs_triton("update", backend):
        from titanlite.ops.triton import exact_sums

        return exact_sums.add_terms(total, terms, limit, faults)
    width = max(1, CHUNK // len(terms))
    for part, values in zip(total.split(width), terms.split(width, 1), strict=True):
        sizes = values.abs()
        is_exact = sizes < limit
        not_finite = ~sizes.amax().isfinite()
        too_large = sizes.nan_to_num_(0, 0).amax() >= limit
        torch.maximum(faults, torch.stack([not_finite, too_large]), out=faults)
        units = values.where(is_exact, 0).float().mul_(1 / UNIT).round_().long()
        part += units.sum(0) if len(units) > 1 else units[0]


def read_total(total: Tensor, gradient: Tensor, backend: str) -> Tensor:
    """Write `total` [n] into `gradient` [n]. Return its squared norm, as int64 `SQUARE_PLACES`."""
    if needs_triton("update", backend):
        from titanlite.ops.triton import exact_sums

        return exact_sums.read_total(total, gradient)
    digits = total.new_zeros(len(SQUARE_PLACES))
    for part, out in zip(total.split(CHUNK), gradient.split(CHUNK), strict=True):
        out.copy_(part.float().mul_(UNIT))
        sizes = F.pad(part, (0, -len(part) % BLOCK)).abs_().view(-1, BLOCK)
        a, b, c = ((sizes >> LIMB_BITS * k) & (2**LIMB_BITS - 1) for k in range(3))
        aa, ab, ac, bb, bc, cc = (
            (x * y).sum(1) for x, y in ((a, a), (a, b), (a, c), (b, b), (b, c), (c, c))
        )
        sums = torch.stack([aa, 2 * ab, 2 * ac + bb, 2 * bc, cc], 1)
        digits += torch.stack([sums & (2**LOW_BITS - 1), sums >> LOW_BITS], 2).sum(0).flatten()
    return digits


def to_digits(values: Tensor) -> Tensor:
    """Add a last dimension with each value's digits in `DIGIT_PLACES`. Infinity becomes NaN."""
    exponents = torch.arange(len(DIGIT_PLACES), device=values.device) * DIGIT_BITS + LEAST_EXPONENT
    inverse_places = ((1023 - exponents) << 52).view(torch.float64)  # A card's exp2 may round.
    return (values.float().double()[..., None] * inverse_places).trunc().fmod(2**DIGIT_BITS)


def from_digits(digits: np.ndarray, places: list[float] = DIGIT_PLACES) -> np.ndarray:
    """Return the numbers whose digits are in the last dimension, each rounded once."""
    rows = (digits * places).reshape(-1, len(places)).tolist()
    return np.array([math.fsum(row) for row in rows]).reshape(digits.shape[:-1])
