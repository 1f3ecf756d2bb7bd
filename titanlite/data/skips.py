"""`training.skip_rows`: the places in a run's order of rows that it passes over.

Steps count the rows that they train on. The n-th of those has a place in the order, which is what
users are shown, and which skipping other rows does not change.
"""

from collections.abc import Iterable, Sequence

import numpy as np

Ranges = list[list[int]]
"""Each has a first and a last place."""


def merged(ranges: Iterable[Sequence[int]]) -> Ranges:
    joined: Ranges = []
    for first, last in sorted(map(tuple, ranges)):
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(joined[-1][1], last)
        else:
            joined.append([first, last])
    return joined


class Skips:
    def __init__(self, ranges: Iterable[Sequence[int]] = ()) -> None:
        self.ranges = merged(ranges)
        self.passed = np.cumsum([0, *(last - first + 1 for first, last in self.ranges)])
        self.trained_before = np.array([first for first, _ in self.ranges]) - self.passed[:-1]

    def places(self, rows: np.ndarray) -> np.ndarray:
        return rows + self.passed[np.searchsorted(self.trained_before, rows, side="right")]

    def end(self, rows: int) -> int:
        """Return the place after that of the last of so many rows."""
        return int(self.places(np.array(rows - 1))) + 1 if rows else 0

    def before(self, place: int) -> Ranges:
        return [[first, min(last, place - 1)] for first, last in self.ranges if first < place]
