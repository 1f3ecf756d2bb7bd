"""Held-out text to measure a loss on. Every token is read once, in order, and short rows are padded."""

import bisect
import itertools
import logging
from collections.abc import Iterable

import numpy as np

from titanlite.data.examples import Examples
from titanlite.data.loader import Microbatch, to_microbatch
from titanlite.data.marks import UNCOUNTED
from titanlite.data.stream import Stream

log = logging.getLogger(__name__)


class HeldOut:
    def __init__(
        self,
        parts: Iterable[Stream | Examples],
        seq_len: int,
        max_rows: int | None = None,
        max_rows_each: int | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self.fingerprint = fingerprint
        self.seq_len = self.longest = seq_len
        self.parts: list[Stream | Examples] = []
        self.starts = [0]
        for part in parts:
            self.parts.append(part)
            if isinstance(part, Examples) and part.has_longer_than(seq_len):
                log.warning("Not every answer is measured whole: %s.", part.describe(seq_len))
            rows = part.padded_rows(seq_len)
            self.starts.append(self.starts[-1] + min(rows, max_rows_each or rows))
            if max_rows is not None and self.starts[-1] >= max_rows:
                break
        self.rows = min(self.starts[-1], max_rows or self.starts[-1])

    def microbatch(self, numbers: range, eos: int | None, longest: int | None = None) -> Microbatch:
        """Read these rows, which are all as long. Any past the end are all padding."""
        rows = np.full((len(numbers), self.seq_len + 1), UNCOUNTED, np.int64)
        in_range = itertools.takewhile(lambda number: number < self.rows, numbers)
        for row, number in zip(rows, in_range, strict=False):
            index = bisect.bisect_right(self.starts, number) - 1
            self.parts[index].read_row(number - self.starts[index], row)
        return to_microbatch(rows, eos)
