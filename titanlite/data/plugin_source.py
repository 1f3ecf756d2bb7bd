"""A source whose rows come from a plug-in's function."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from titanlite.errors import UserError

FINGERPRINT_ROWS = 8


class PluginSource:
    def __init__(
        self, name: str, row: Callable[[int], Sequence[int]], seq_len: int, vocab_size: int
    ) -> None:
        self.name, self.row, self.seq_len, self.vocab_size = name, row, seq_len, vocab_size
        # The first rows stand for all, so that a resume notices when the source has changed.
        first = self.read(np.arange(FINGERPRINT_ROWS))
        self.identity = {"content": hashlib.sha256(first.tobytes()).hexdigest()[:16], "held_out": 0}

    def read(self, ordinals: np.ndarray) -> np.ndarray:
        return np.stack([self._checked(number) for number in ordinals.tolist()])

    def describe(self, needed: int, share: str) -> str:
        return f"{self.name}: {needed:,} rows from a plug-in{share}"

    def _checked(self, number: int) -> np.ndarray:
        row = np.asarray(self.row(number))
        if row.shape != (self.seq_len + 1,) or row.dtype.kind not in "iu":
            raise UserError(
                f"row {number} of the source {self.name!r} has the shape {list(row.shape)} and the "
                f"type {row.dtype}. It should be training.seq_len + 1 = {self.seq_len + 1} token ids."
            )
        if row.min() < 0 or row.max() >= self.vocab_size:
            raise UserError(
                f"row {number} of the source {self.name!r} has ids from {row.min()} to {row.max()}, "
                f"outside the model's vocabulary of {self.vocab_size}."
            )
        return row.astype(np.int64)
