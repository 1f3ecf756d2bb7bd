"""Tokenized prompts with their answers, as rows. An example is never split between two."""

import math
from typing import NamedTuple

import numpy as np

from titanlite.data.marks import ID_BITS, STARTS, UNCOUNTED
from titanlite.data.order import shuffled
from titanlite.data.origins import Place, places_in
from titanlite.data.packing import Packing
from titanlite.data.stream import Stream, check_ids

START, LENGTH, FIRST_ANSWER = range(3)
"""The columns of the index. The last counts from the example's start."""


class _Cut(NamedTuple):
    """The examples at one row length. A longer one loses its end, and with its answer its place."""

    starts: np.ndarray
    lengths: np.ndarray
    packing: Packing


class Examples:
    """It has the methods of a `Stream` that rows are read through."""

    def __init__(self, marked: Stream, index: np.ndarray, packs: bool) -> None:
        """`marked` holds the ids, with `UNCOUNTED` on all but the answers'."""
        self.marked, self.index, self.packs = marked, index, packs
        self.cuts: dict[int, _Cut] = {}

    def __len__(self) -> int:
        return int(self.index[:, LENGTH].sum())

    def split(self, share: float) -> tuple["Examples", "Examples"]:
        """Part that share of the examples from the end."""
        kept, rest = np.split(self.index, [len(self.index) - math.ceil(len(self.index) * share)])
        return Examples(self.marked, kept, self.packs), Examples(self.marked, rest, self.packs)

    def rows(self, seq_len: int) -> int:
        return len(self._cut(seq_len).packing)

    padded_rows = rows

    def read_row(self, number: int, out: np.ndarray) -> None:
        cut, at = self._cut(len(out) - 1), 0
        out[:] = UNCOUNTED
        for example in _examples_of(cut, number):
            first = at
            for file, ids in self.marked.runs(int(cut.starts[example]), int(cut.lengths[example])):
                check_ids(ids & ID_BITS, file, self.marked.vocab_size)
                out[at : at + len(ids)] = ids
                at += len(ids)
            out[first] |= STARTS | UNCOUNTED
        out[at : at + 1] |= STARTS  # The padding is a document too.

    def places(self, number: int, seq_len: int) -> list[Place]:
        """A row to train on is of the first examples, so their place in the index is their number."""
        cut, folder = self._cut(seq_len), self.marked.files[0].path.parent
        numbers = np.searchsorted(self.index[:, START], cut.starts[_examples_of(cut, number)])
        return [place for n in numbers.tolist() for place in places_in(folder, "example", n, 1)]

    def has_longer_than(self, seq_len: int) -> bool:
        return bool((self.index[:, LENGTH] > seq_len + 1).any())

    def describe(self, seq_len: int) -> str:
        cut = self._cut(seq_len)
        padding = 1 - cut.lengths.sum() / max(1, len(cut.packing) * (seq_len + 1))
        dropped = len(self.index) - len(cut.lengths)
        shortened = np.count_nonzero(self.index[:, LENGTH] > seq_len + 1) - dropped
        return (
            f"{len(self.index):,} examples, {'packed in' if self.packs else 'one in each of'} "
            f"{len(cut.packing):,} rows of {seq_len}, with {padding:.1%} of padding. {shortened:,} "
            f"lose their end, and {dropped:,} are left out because their prompt fills the row"
        )

    def _cut(self, seq_len: int) -> _Cut:
        if seq_len not in self.cuts:
            index = self.index[self.index[:, FIRST_ANSWER] <= seq_len]
            lengths = np.minimum(index[:, LENGTH], seq_len + 1)
            packing = Packing(lengths, seq_len + 1, self.packs)
            self.cuts[seq_len] = _Cut(index[:, START], lengths, packing)
        return self.cuts[seq_len]


def _examples_of(cut: _Cut, row: int) -> list[int]:
    """Packing sorts the rows by their examples' lengths, and validation may take only the first."""
    (row,) = shuffled(np.array([row]), len(cut.packing), "packing").tolist()
    return cut.packing.examples_of(row).tolist()
