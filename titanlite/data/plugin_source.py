"""A source whose rows come from a plug-in's function."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from titanlite import plugins
from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.data.origins import Place
from titanlite.data.sources import Opener
from titanlite.errors import UserError

FINGERPRINT_ROWS = 8


class PluginSource:
    has_loss_masks = False

    def __init__(self, name: str, config: Config, opener: Opener) -> None:
        self.name, self.config, self.opener = name, config, opener
        self.built: dict[int, PluginRows] = {}
        # The first rows stand for all, so that a resume notices when the source has changed.
        first = self.rows(config.training.seq_len).read(np.arange(FINGERPRINT_ROWS))
        self.identity = {"content": hashlib.sha256(first.tobytes()).hexdigest()[:16], "held_out": 0}

    def rows(self, seq_len: int) -> "PluginRows":
        """The plug-in builds its function once for each row length."""
        if seq_len not in self.built:
            config = keys.updated(self.config, {"training.seq_len": seq_len})
            row = plugins.SOURCES[self.name.lower()](config, self.opener.tokenizer)
            self.built[seq_len] = PluginRows(self.name, row, seq_len, self.opener.vocab_size)
        return self.built[seq_len]


@dataclass(frozen=True)
class PluginRows:
    name: str
    row: Callable[[int], Sequence[int]]
    seq_len: int
    vocab_size: int

    def read(self, ordinals: np.ndarray) -> np.ndarray:
        return np.stack([self._checked(number) for number in ordinals.tolist()])

    def places(self, ordinal: int) -> list[Place]:
        return [Place(self.name, "row", ordinal, 1)]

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
