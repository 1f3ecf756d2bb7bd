"""Held-out text to measure a loss on. Every token is read once, in order, and short rows are padded."""

import bisect
import itertools
import math
from collections.abc import Iterable

import numpy as np

from titanlite.data.loader import Microbatch, to_microbatch
from titanlite.data.stream import Stream

IGNORE = -100


class HeldOut:
    def __init__(
        self, streams: Iterable[Stream], seq_len: int, max_rows: int | None = None
    ) -> None:
        self.seq_len = seq_len
        self.streams: list[Stream] = []
        self.starts = [0]
        for stream in streams:
            self.streams.append(stream)
            labels = max(0, len(stream) - 1)
            self.starts.append(self.starts[-1] + math.ceil(labels / seq_len))
            if max_rows is not None and self.starts[-1] >= max_rows:
                break
        self.rows = min(self.starts[-1], max_rows or self.starts[-1])

    def microbatch(self, numbers: range, eos: int | None) -> Microbatch:
        """Read these rows. Any past the end are all padding, so that the ranks stay in step."""
        rows = np.full((len(numbers), self.seq_len + 1), IGNORE, np.int64)
        in_range = itertools.takewhile(lambda number: number < self.rows, numbers)
        for row, number in zip(rows, in_range, strict=False):
            index = bisect.bisect_right(self.starts, number) - 1
            stream, start = self.streams[index], (number - self.starts[index]) * self.seq_len
            stream.read(start, row[: len(stream) - start])
        batch = to_microbatch(rows, eos)
        return batch._replace(tokens=batch.tokens.clamp(min=0))
