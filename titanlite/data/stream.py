"""Token files joined end to end."""

import bisect
import collections
import copy
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite.data.origins import INPUTS, Place, places_in
from titanlite.data.token_files import TokenFile
from titanlite.errors import UserError


class Stream:
    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.files = [file for file in files if file.tokens]
        self.vocab_size = vocab_size
        self.starts = [0, *itertools.accumulate(file.tokens for file in self.files)]
        self.span = range(self.starts[-1])

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Stream":
        cut = copy.copy(self)
        cut.span = self.span[part]
        return cut

    def rows(self, seq_len: int) -> int:
        """Count the whole rows. A row's last token, which is only a label, also starts the next."""
        return max(0, len(self) - 1) // seq_len

    def padded_rows(self, seq_len: int) -> int:
        return math.ceil(max(0, len(self) - 1) / seq_len)

    def split(self, share: float) -> tuple["Stream", "Stream"]:
        """Part that share of the tokens from the end."""
        kept = len(self) - math.ceil(len(self) * share)
        return self[:kept], self[kept:]

    def read_row(self, number: int, out: np.ndarray) -> None:
        """A last row that is short fills only the start of `out`."""
        start = number * (len(out) - 1)
        self.read(start, out[: len(self) - start])

    def read(self, start: int, out: np.ndarray) -> None:
        for file, ids in self.runs(start, len(out)):
            out[: len(ids)] = ids
            check_ids(out[: len(ids)], file, self.vocab_size)
            out = out[len(ids) :]

    def runs(self, start: int, count: int) -> Iterator[tuple[TokenFile, np.ndarray]]:
        """Yield each file's share of these tokens, as it stores them and unchecked."""
        for index, offset, size in self._shares(start, count):
            yield self.files[index], self.files[index].read(offset, size)

    def places(self, number: int, seq_len: int) -> list[Place]:
        """Say where a row lies: in the text that shards were made from, if they record that."""
        found: list[Place] = []
        for index, offset, size in self._shares(number * seq_len, seq_len + 1):
            file = self.files[index]
            if file.format == "shards" and (file.path.parent / INPUTS).exists():
                earlier = (f for f in self.files[:index] if f.path.parent == file.path.parent)
                offset += sum(each.tokens for each in earlier)
                found += places_in(file.path.parent, "token", offset, size)
            else:
                found.append(Place(str(file.path), "token", offset, size))
        return found

    def _shares(self, start: int, count: int) -> Iterator[tuple[int, int, int]]:
        at = self.span.start + start
        while count:
            index = bisect.bisect_right(self.starts, at) - 1
            size = min(count, self.starts[index + 1] - at)
            yield index, at - self.starts[index], size
            at, count = at + size, count - size

    def describe(self) -> str:
        kinds = collections.Counter(f"{file.format}, in {file.dtype.name}" for file in self.files)
        return "; ".join(f"{count:,} file(s) as {kind}" for kind, count in kinds.items())


def check_ids(ids: np.ndarray, file: TokenFile, vocab_size: int) -> None:
    """Refuse a bad id here. On a GPU it would be an assert in the embedding that names no file."""
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= vocab_size:
        raise UserError(
            f"{file.path} holds the token id {low if low < 0 else high}, outside the model's "
            f"vocabulary of {vocab_size}. Check its tokenizer, or raise model.args.vocab_size."
            f"{file.width_hint}"
        )
