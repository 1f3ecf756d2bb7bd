"""A multiple-choice task as rows to score: each is a question with one of its choices."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from titanlite.data.loader import Microbatch, to_microbatch
from titanlite.data.marks import STARTS, UNCOUNTED
from titanlite.data.questions import Question
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError

log = logging.getLogger(__name__)

LENGTH_STEP = 64
"""A pass is padded to a multiple of this, so that kernels see few shapes."""


class Choices:
    def __init__(
        self,
        name: str,
        questions: Sequence[Question],
        tokenizer: Tokenizer,
        seq_len: int,
        parts: int = 1,
    ) -> None:
        """A row has at most `seq_len` tokens to read, and is cut into that many equal `parts`."""
        self.seq_len, self.step = seq_len, math.lcm(LENGTH_STEP, parts)
        self.answers = np.array([question.answer for question in questions])
        self.starts = np.cumsum([0, *(len(question.choices) for question in questions)])
        pairs = [_pair(q.prompt, choice) for q in questions for choice in q.choices]
        self.bytes = np.array([len(continuation.encode()) for _, continuation in pairs])
        rows = [_marked(tokenizer, *pair) for pair in pairs]
        if any(np.count_nonzero(row < UNCOUNTED) > seq_len for row in rows):
            raise UserError(
                f"a choice of the task {name} has over {seq_len} tokens. Raise the seq_len."
            )
        if cut := sum(len(row) > seq_len + 1 for row in rows):
            log.warning(
                "%d row(s) of the task %s lose their start, to fit %d tokens.", cut, name, seq_len
            )
        self.order = np.argsort([-len(row) for row in rows], kind="stable")
        self.marked = [rows[number][-seq_len - 1 :] for number in self.order]
        self.rows, self.longest = len(rows), max(self.step, len(self.marked[0]) - 1)

    def microbatch(self, numbers: range, eos: int | None, longest: int | None = None) -> Microbatch:
        """Rows get shorter with their numbers. All are padded as that numbered `longest` would be."""
        needed = len(self.marked[numbers.start if longest is None else longest]) - 1
        length = min(self.seq_len, self.step * math.ceil(needed / self.step))
        rows = np.full((len(numbers), length + 1), UNCOUNTED, np.int64)
        for row, marked in zip(rows, self.marked[numbers.start : numbers.stop], strict=False):
            row[: len(marked)] = marked
        rows[:, 0] |= STARTS
        return to_microbatch(rows, eos)

    def scores(self, nats: np.ndarray) -> dict[str, float]:
        """`nats` has each row's summed loss. Of choices that tie, the first is taken."""
        losses = np.empty(self.rows)
        losses[self.order] = nats[: self.rows]
        right = self.starts[:-1] + self.answers

        def accuracy(values: np.ndarray) -> float:
            if not np.isfinite(values).all():
                return math.nan
            picked = [each.argmin() for each in np.split(values, self.starts[1:-1])]
            return float(np.mean(picked == self.answers))

        return {
            "accuracy": accuracy(losses),
            "accuracy_per_byte": accuracy(losses / self.bytes),
            "bits_per_byte": float(losses[right].sum() / math.log(2) / self.bytes[right].sum()),
        }


def _pair(prompt: str, choice: str) -> tuple[str, str]:
    """White space at the prompt's end goes with the choice. If there is none, a space parts them."""
    context = prompt.rstrip()
    gap = prompt[len(context) :] or ("" if choice[0].isspace() else " ")
    return context, gap + choice


def _marked(tokenizer: Tokenizer, context: str, continuation: str) -> np.ndarray:
    """The two are tokenized as one text, and a token counts if any of it is the choice's."""
    ids, _, stops = tokenizer.encode_with_offsets(context + continuation, with_specials=False)
    marked = ids.astype(np.int64) | np.where(stops > len(context), 0, UNCOUNTED)
    opening = tokenizer.opening or ([tokenizer.eos] if marked[0] < UNCOUNTED else [])
    return np.concatenate([np.array(opening, np.int64) | UNCOUNTED, marked])
