"""Rounds fp32 to bf16 at random, up or down, so that changes too small for bf16 still add up.

An element's random number is a hash of a key and of its place in the whole tensor. So the result
depends on no generator's state, and not on how the tensor is sharded.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from titanlite.ops.backends import needs_triton

MULTIPLIERS = 0x21F0AAAD, 0x735A2D97
"""Those of a 32-bit hash from Chris Wellons's hash prospector. No product passes an int64."""
PLACE_MASK, HASH_MASK = 2**31 - 1, 2**32 - 1
CHUNK = 2**22


class Noise(NamedTuple):
    """A shard's elements lie in the whole tensor as runs of `run`, which start `stride` apart."""

    first: int
    """The key, plus the place of the shard's first element."""
    run: int
    stride: int


def round_into(out: Tensor, values: Tensor, noise: Noise, backend: str) -> None:
    """Write the finite fp32 `values` to the bf16 `out`. `backend` is the update's."""
    bits, halves = values.view(-1).view(torch.int32), out.view(-1).view(torch.int16)
    if needs_triton("update", backend):
        from titanlite.ops.triton import rounding

        return rounding.round_into(halves, bits, noise)
    for start in range(0, len(bits), CHUNK):
        part = slice(start, min(start + CHUNK, len(bits)))
        at = torch.arange(part.start, part.stop, device=bits.device)
        x = (
            (noise.first & PLACE_MASK) + at + at // noise.run * (noise.stride - noise.run)
        ) & PLACE_MASK
        x = (x ^ x >> 16) * MULTIPLIERS[0] & HASH_MASK
        x = (x ^ x >> 15) * MULTIPLIERS[1] & HASH_MASK
        halves[part] = (bits[part] + ((x ^ x >> 15) & 0xFFFF)) >> 16
