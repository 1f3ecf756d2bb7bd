"""Assigns rows to sources in a fixed pattern, which keeps each within one row of its share."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from titanlite.errors import UserError

MAX_PERIOD = 100_000


def quotas(weights: Sequence[float]) -> list[int]:
    """Return each source's rows per period: exact if the weights allow, or to 1 in 100,000."""
    exact = [Fraction(repr(float(weight))) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = min(math.lcm(*(share.denominator for share in shares)), MAX_PERIOD)
    counts = [int(share * period) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: counts[i] - shares[i] * period)
    for index in by_remainder[: period - sum(counts)]:
        counts[index] += 1
    if starved := [
        weight for weight, count in zip(weights, counts, strict=True) if weight and not count
    ]:
        raise UserError(
            f"the weight {starved[0]} of a source is under 1 in {MAX_PERIOD:,} "
            "of the total, so it would get no row. Raise it, or set it to 0."
        )
    return counts


class SourceMix:
    def __init__(self, rows_per_period: Sequence[int]) -> None:
        self.quotas = np.array(rows_per_period)
        self.sources, self.ordinals = _pattern(self.quotas.tolist())

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's source, and how many earlier rows that source gave."""
        periods, places = np.divmod(rows, len(self.sources))
        sources = self.sources[places]
        return sources, periods * self.quotas[sources] + self.ordinals[places]

    def counts(self, rows: int) -> list[int]:
        """Return how many of the first `rows` rows each source gives."""
        periods, rest = divmod(rows, len(self.sources))
        in_last_period = np.bincount(self.sources[:rest], minlength=len(self.quotas))
        return (periods * self.quotas + in_last_period).tolist()


def _pattern(quotas: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the source of each row of a period, and the row's ordinal in that source.

    Among the sources that are not ahead of their share, the one with the earliest deadline goes next.
    """
    period = sum(quotas)
    given = [0] * len(quotas)
    waiting = [(0, source) for source in range(len(quotas)) if quotas[source]]
    ready: list[tuple[int, int]] = []
    pattern = []
    for place in range(period):
        while waiting and waiting[0][0] <= place:
            _, source = heapq.heappop(waiting)
            deadline = math.ceil((given[source] + 1) * period / quotas[source])
            heapq.heappush(ready, (deadline, source))
        _, source = heapq.heappop(ready)
        pattern.append((source, given[source]))
        given[source] += 1
        heapq.heappush(waiting, (given[source] * period // quotas[source], source))
    sources, ordinals = np.array(pattern).T
    return sources, ordinals
