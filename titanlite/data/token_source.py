"""A source of tokens, and its rows at one length, in a new order each epoch."""

import numpy as np

from titanlite.data.examples import Examples
from titanlite.data.order import shuffled
from titanlite.data.origins import Place
from titanlite.data.sources import Opened
from titanlite.data.stream import Stream
from titanlite.errors import UserError


class TokenSource:
    def __init__(self, opened: Opened, holdout: float) -> None:
        self.opened, self.name = opened, opened.name
        self.holdout: Stream | Examples
        kept, self.holdout = next(opened.parts).split(holdout)
        self.parts = [kept]
        """Those that have been fetched."""
        self.has_loss_masks = isinstance(kept, Examples)
        self.identity = {"content": opened.fingerprint, "held_out": len(self.holdout)}

    def part(self, number: int) -> Stream | Examples:
        while len(self.parts) <= number:
            self.parts.append(next(self.opened.parts))
        return self.parts[number]

    def describe(self, share: str, epochs: float) -> str:
        fetched, parts = len(self.parts), self.opened.part_count
        tokens = f"{self.name}: {sum(map(len, self.parts)):,} tokens"
        how = f". Read {self.opened.read_as}"
        if fetched < parts:
            return f"{tokens} in {fetched} of {parts} files{share}, about {epochs:.3g} epochs{how}"
        return f"{tokens}{share}, {epochs:.3g} epochs{how}"


class ShuffledRows:
    """The first epoch takes the parts in turn and shuffles within each, so that fetching another part
    changes no earlier row. Later epochs, which need every part, shuffle across them.
    """

    def __init__(
        self, source: TokenSource, seq_len: int, first_part: int, needed: int, key: str
    ) -> None:
        """Fetch enough parts for `needed` rows."""
        self.seq_len, self.key, self.first_part = seq_len, key, first_part
        self.part_count = source.opened.part_count
        self.parts: list[Stream | Examples] = []
        sizes = [0]
        while sum(sizes) < needed and len(self.parts) < self.part_count:
            self.parts.append(source.part((first_part + len(self.parts)) % self.part_count))
            sizes.append(self.parts[-1].rows(seq_len))
        self.starts = np.cumsum(sizes)
        self.size = int(self.starts[-1])
        if needed and not self.size:
            problem = (
                f"{len(source.parts[0]):,} tokens to train on, fewer than one row of "
                f"{seq_len + 1:,}. Add text, or lower"
            )
            if source.has_loss_masks:
                problem = (
                    f"no example to train on whose answer starts within {seq_len:,} tokens. Raise"
                )
            if len(source.holdout) and not len(source.parts[0]):
                raise UserError(f"training.holdout takes all of {source.name}. Add to it.")
            raise UserError(f"{source.name} has {problem} training.seq_len.")

    def read(self, ordinals: np.ndarray) -> np.ndarray:
        """Return the rows at these positions in the source's shuffled, repeating order."""
        rows = np.empty((len(ordinals), self.seq_len + 1), np.int64)
        for row, (part, number) in zip(rows, self._find(ordinals), strict=True):
            part.read_row(number, row)
        return rows

    def places(self, ordinal: int) -> list[Place]:
        ((part, number),) = self._find(np.array([ordinal]))
        return part.places(number, self.seq_len)

    def _find(self, ordinals: np.ndarray) -> list[tuple[Stream | Examples, int]]:
        """Return each one's part, and its row in that."""
        epochs, index = np.divmod(ordinals, self.size)
        assert len(self.parts) == self.part_count or not epochs.any(), "not fetched"
        # A block is the range that is shuffled: one part in the first epoch, and then all (-1).
        blocks = np.where(epochs == 0, self._part_of(index), -1)
        for epoch, block in set(zip(epochs.tolist(), blocks.tolist(), strict=True)):
            if epoch == 0:
                start, stop = int(self.starts[block]), int(self.starts[block + 1])
            else:
                start, stop = 0, self.size
            in_block = (epochs == epoch) & (blocks == block)
            key = f"{self.key}/{epoch}/{block}"
            index[in_block] = start + shuffled(index[in_block] - start, stop - start, key)
        found = zip(self._part_of(index).tolist(), index.tolist(), strict=True)
        return [(self.parts[part], number - int(self.starts[part])) for part, number in found]

    def epochs(self, rows: int) -> float:
        """It is an estimate unless every part is fetched."""
        return rows / max(1, self.size) * len(self.parts) / self.part_count

    def next_unread_part(self, rows: int) -> int:
        """Return the part after those that the first `rows` rows come from. It may pass the last."""
        return self.first_part + int(np.searchsorted(self.starts, rows))

    def _part_of(self, index: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, index, side="right") - 1
