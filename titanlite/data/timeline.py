"""Where a run is at each step: a list of stretches, within which every step is alike."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from titanlite.errors import UserError

STATE_KEY = "timeline"
FORMAT_VERSION = 1


class Position(NamedTuple):
    """How much of a run is behind it."""

    step: int = 0
    row: int = 0
    tokens: int = 0


class Stretch(NamedTuple):
    start: Position
    rows: int
    """Those of one step."""
    seq_len: int
    quotas: tuple[int, ...]
    """Each source's rows in one period of the mix."""

    def after(self, step: int) -> Position:
        rows = (step - self.start.step) * self.rows
        return Position(step, self.start.row + rows, self.start.tokens + rows * self.seq_len)


class Past(NamedTuple):
    """What a checkpoint knows of the steps behind it."""

    position: Position = Position()
    stretches: tuple[Stretch, ...] = ()

    @staticmethod
    def of(state: Mapping[str, Any]) -> "Past":
        position = Position(**state["position"])
        if STATE_KEY not in state:  # The first release had one row length and one mix.
            data = state["data"]
            quotas = tuple(source["quota"] for source in data["sources"])
            only = Stretch(Position(), state["global_batch_size"], data["training.seq_len"], quotas)
            return Past(position, (only,))
        if state[STATE_KEY]["format_version"] > FORMAT_VERSION:
            raise UserError(
                "the checkpoint's phases were saved by a newer titanlite. Upgrade this one."
            )
        return Past(position, from_json(state[STATE_KEY]["stretches"]))


def from_json(listed: Sequence[Mapping[str, Any]]) -> tuple[Stretch, ...]:
    return tuple(
        Stretch(Position(**each["start"]), each["rows"], each["seq_len"], tuple(each["quotas"]))
        for each in listed
    )


def as_json(stretches: Sequence[Stretch]) -> list[dict[str, Any]]:
    return [each._asdict() | {"start": each.start._asdict()} for each in stretches]


def stretch_of(stretches: Sequence[Stretch], step: int) -> Stretch:
    return stretches[max(0, bisect.bisect_left(stretches, step, key=lambda s: s.start.step) - 1)]


def step_reaching(stretches: Sequence[Stretch], tokens: int) -> int:
    """Return the first step after which the run has trained on at least that many tokens."""
    later = bisect.bisect_left(stretches, tokens, key=lambda each: each.start.tokens)
    if not later:
        return 0
    start, rows, seq_len, _ = stretches[later - 1]
    step = start.step + -(-(tokens - start.tokens) // (rows * seq_len))
    return min(step, stretches[later].start.step) if later < len(stretches) else step
