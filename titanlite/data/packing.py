"""Puts whole examples into rows, the longest first, each where it leaves the least room.

Examples of one length are interchangeable, so the work and the result grow with the number of
lengths, and not of examples (as in Krell et al., arXiv:2107.02027).
"""

import bisect
from typing import NamedTuple

import numpy as np


class _Rows(NamedTuple):
    """Rows that are filled alike."""

    number: int
    runs: tuple[tuple[int, int], ...]
    """For each (first, n), row j takes n examples, from place first + j * n in the sorted order."""

    def without_first(self, rows: int) -> "_Rows":
        return _Rows(self.number - rows, tuple((first + rows * n, n) for first, n in self.runs))


class Packing:
    def __init__(self, lengths: np.ndarray, room: int, packs: bool) -> None:
        """No length is over `room`. Unless it `packs`, each example has a row to itself."""
        self.order = np.argsort(-lengths, kind="stable")
        self.groups = (
            _best_fit(lengths[self.order], room) if packs else [_Rows(len(lengths), ((0, 1),))]
        )
        self.starts = np.cumsum([0, *(group.number for group in self.groups)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def examples_of(self, row: int) -> np.ndarray:
        group = int(np.searchsorted(self.starts, row, side="right")) - 1
        runs = self.groups[group].without_first(row - int(self.starts[group])).runs
        return np.concatenate([self.order[first : first + n] for first, n in runs])


def _best_fit(descending: np.ndarray, room: int) -> list[_Rows]:
    by_space: list[tuple[int, _Rows]] = []
    firsts = np.flatnonzero(np.diff(descending, prepend=0)).tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(descending)], strict=False):
        length = int(descending[first])
        while first < stop:
            at = bisect.bisect_left(by_space, length, key=_space)
            is_new = at == len(by_space)
            space, rows = (room, _Rows(stop - first, ())) if is_new else by_space.pop(at)
            each = min(space // length, stop - first)
            filled = min(rows.number, (stop - first) // each)
            fuller = _Rows(filled, (*rows.runs, (first, each)))
            bisect.insort(by_space, (space - each * length, fuller), key=_space)
            if filled < rows.number and not is_new:
                bisect.insort(by_space, (space, rows.without_first(filled)), key=_space)
            first += filled * each
    return [rows for _, rows in by_space]


def _space(entry: tuple[int, _Rows]) -> int:
    return entry[0]
