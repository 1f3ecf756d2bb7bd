"""The rows that a resumed run passes over. A range holds without being given again."""

from collections.abc import Sequence

from titanlite.data.skips import Ranges, Skips, merged
from titanlite.errors import UserError


def inherited_skips(asked: Ranges | None, saved: Ranges, ahead: Ranges, rows: int) -> Ranges:
    """`saved` are those of the checkpoint, which has trained on that many `rows`. Of those in
    `ahead`, the rows that it has not reached count.
    """
    passed = Skips(saved).before(place := Skips(saved).end(rows))
    if asked == []:
        return passed
    _check_not_reached(asked or [], passed, place)
    coming = [[max(first, place), last] for first, last in ahead if last >= place]
    return merged([*passed, *coming, *(asked or [])])


def _check_not_reached(asked: Sequence[list[int]], passed: Ranges, place: int) -> None:
    for first, last in Skips(asked).before(place):
        if merged([*passed, [first, last]]) != passed:
            raise UserError(
                f"training.skip_rows has rows from {first} on, and the checkpoint has trained on "
                f"those up to {place - 1}. Go back to an earlier one with checkpoint.load_step."
            )
