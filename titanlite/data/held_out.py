"""Text to measure a loss on: read in order, every token once, with the last rows padded."""

import bisect
import itertools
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
            self.starts.append(self.starts[-1] + -(-max(0, len(stream) - 1) // seq_len))
            if max_rows is not None and self.starts[-1] >= max_rows:
                break
        self.rows = min(self.starts[-1], max_rows or self.starts[-1])

    def microbatch(self, numbers: range, eos: int | None) -> Microbatch:
        """A number past the end gives a row that is all padding, so ranks stay in step."""
        rows = np.full((len(numbers), self.seq_len + 1), IGNORE, np.int64)
        for row, number in zip(
            rows, itertools.takewhile(lambda n: n < self.rows, numbers), strict=False
        ):
            index = bisect.bisect_right(self.starts, number) - 1
            stream, start = self.streams[index], (number - self.starts[index]) * self.seq_len
            stream.read(start, row[: len(stream) - start])
        batch = to_microbatch(rows, eos)
        return batch._replace(tokens=batch.tokens.clamp(min=0))
