"""Which source each of a run's rows comes from, and how many rows that source has given before.

A source counts its rows for each row length apart. The mix's pattern starts anew when the weights
or the row length change, and not when only the batch size does.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from titanlite.data.mix import SourceMix
from titanlite.data.skips import Skips
from titanlite.data.timeline import Stretch

Taken = dict[int, np.ndarray]
"""For each row length, in the order of their first use, the rows that each source has given."""


class Span(NamedTuple):
    first_row: int
    first_place: int
    seq_len: int
    mix: SourceMix
    before: Taken


class SourcePositions:
    def __init__(self, stretches: Sequence[Stretch], sources: int, skips: Skips) -> None:
        """A stretch that starts at row 0 reads other data than those before it."""
        first = max(number for number, each in enumerate(stretches) if each.start.row == 0)
        self.skips = skips
        self.spans: list[Span] = []
        for start, _, seq_len, given in stretches[first:]:
            quotas, last = [*given, *[0] * (sources - len(given))], self.spans[-1:]
            if not last or (last[0].seq_len, last[0].mix.quotas.tolist()) != (seq_len, quotas):
                before = self.taken(start.row) if last else {}
                before.setdefault(seq_len, np.zeros(sources, np.int64))
                self.spans.append(
                    Span(start.row, skips.end(start.row), seq_len, SourceMix(quotas), before)
                )

    def span_of(self, row: int) -> Span:
        return self.spans[bisect.bisect_right(self.spans, row, key=lambda s: s.first_row) - 1]

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's source and its ordinal there. The rows are of one step."""
        span = self.span_of(int(rows[0]))
        sources, ordinals = span.mix.locate(self.skips.places(rows) - span.first_place)
        return sources, span.before[span.seq_len][sources] + ordinals

    def taken(self, rows: int) -> Taken:
        """Return what the first `rows` rows take."""
        span = self.span_of(rows)
        in_span = span.mix.counts(self.skips.end(rows) - span.first_place)
        return span.before | {span.seq_len: span.before[span.seq_len] + in_span}
