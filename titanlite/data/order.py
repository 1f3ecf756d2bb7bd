"""The order of rows, computed on demand: nothing here grows with the corpus."""

import hashlib

import numpy as np

ROUNDS = 8


def shuffled(index: np.ndarray, size: int, key: str) -> np.ndarray:
    """Map each index in `range(size)` through the permutation that `key` selects.

    A Feistel network permutes the next even power of two, and values beyond `size` go round again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low = np.uint64((1 << int(half)) - 1)
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")[:ROUNDS]
    values = index.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right ^ round_key) & low)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
