"""The order of rows, computed on demand: nothing here grows with the corpus."""

import hashlib
import struct

import numpy as np

ROUNDS = 8
UINT64 = 2**64 - 1


def shuffled(index: np.ndarray, size: int, key: str) -> np.ndarray:
    """Map each index in `range(size)` through the permutation that `key` selects.

    A Feistel network permutes the next even power of two, and values beyond `size` go round again.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    round_keys = struct.unpack_from(f"<{ROUNDS}Q", hashlib.sha512(key.encode()).digest())

    # A step needs a handful of rows, and for so few, plain integers are faster than arrays.
    def permute(value: int) -> int:
        while True:
            left, right = value >> half_bits, value & mask
            for round_key in round_keys:
                left, right = right, left ^ (_scramble(right ^ round_key) & mask)
            value = left << half_bits | right
            if value < size:
                return value

    return np.array([permute(value) for value in index.tolist()], np.int64)


def _scramble(x: int) -> int:
    """Apply the finaliser of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & UINT64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & UINT64
    return x ^ x >> 31
