"""The training data as numbered rows. Row g is a pure function of the data, the seed and g."""

import hashlib
import math

import numpy as np

from titanlite.config.schema import Source, Training
from titanlite.data.mixer import Mixer
from titanlite.data.order import shuffled
from titanlite.data.readers import TextOptions
from titanlite.data.sources import Opened, Opener
from titanlite.errors import UserError


class Epochs:
    """One source's rows, in a new order each epoch.

    The first epoch takes the parts in turn and shuffles within each, so that fetching another part
    changes no earlier row. Later epochs, which need every part, shuffle across them.
    """

    def __init__(self, opened: Opened, config: Training, needed: int, key: str) -> None:
        self.opened, self.seq_len, self.key = opened, config.seq_len, key
        first = next(opened.parts)
        kept = len(first) - math.ceil(len(first) * config.holdout)
        self.parts, self.holdout = [first[:kept]], first[kept:]
        sizes = [0, self.parts[0].rows(self.seq_len)]
        while sum(sizes) < needed and len(self.parts) < opened.part_count:
            self.parts.append(next(opened.parts))
            sizes.append(self.parts[-1].rows(self.seq_len))
        self.starts = np.cumsum(sizes)
        self.size = int(self.starts[-1])
        if needed and not self.size:
            raise UserError(
                f"{opened.name} has {kept:,} tokens to train on, fewer than one row of "
                f"{self.seq_len + 1:,}. Add text, or lower training.seq_len."
            )

    def read(self, ordinals: np.ndarray) -> np.ndarray:
        epochs, index = np.divmod(ordinals, self.size)
        assert len(self.parts) == self.opened.part_count or not epochs.any(), "not fetched"
        blocks = np.where(epochs == 0, self._part_of(index), -1)
        for epoch, block in set(zip(epochs.tolist(), blocks.tolist(), strict=True)):
            start, stop = (0, self.size) if epoch else self.starts[block : block + 2].tolist()
            mine = (epochs == epoch) & (blocks == block)
            index[mine] = start + shuffled(
                index[mine] - start, stop - start, f"{self.key}/{epoch}/{block}"
            )
        rows = np.empty((len(index), self.seq_len + 1), np.int64)
        for row, number, part in zip(
            rows, index.tolist(), self._part_of(index).tolist(), strict=True
        ):
            self.parts[part].read((number - int(self.starts[part])) * self.seq_len, row)
        return rows

    def _part_of(self, index: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, index, side="right") - 1


class Corpus:
    def __init__(self, config: Training, opener: Opener, seed: int, rows: int) -> None:
        """Open the sources, fetching enough of each for the first `rows` rows."""
        named = config.sources or [Source(dataset=config.dataset, dataset_path=config.dataset_path)]
        self.seq_len = config.seq_len
        self.mixer = Mixer([source.weight for source in named])
        self.needed = self.mixer.counts(rows)
        self.sources = []
        for number, (source, needed) in enumerate(zip(named, self.needed, strict=True)):
            options = TextOptions(source.text_field or config.text_field, config.skip_bad_lines)
            opened = opener.open(source.dataset or "", source.dataset_path, options)
            self.sources.append(Epochs(opened, config, needed, f"{seed}/{number}"))

    @property
    def identity(self) -> list[dict[str, object]]:
        pairs = zip(self.sources, self.mixer.quotas.tolist(), strict=True)
        return [
            {"content": s.opened.fingerprint, "quota": q, "held_out": len(s.holdout)}
            for s, q in pairs
        ]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.identity).encode()).hexdigest()[:16]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return those rows as [len(numbers), seq_len + 1] token ids."""
        sources, ordinals = self.mixer.locate(numbers)
        rows = np.empty((len(numbers), self.seq_len + 1), np.int64)
        for source in set(sources.tolist()):
            rows[sources == source] = self.sources[source].read(ordinals[sources == source])
        return rows

    def describe(self) -> list[str]:
        lines = []
        for source, needed, quota in zip(self.sources, self.needed, self.mixer.quotas, strict=True):
            fetched, parts = len(source.parts), source.opened.part_count
            epochs = needed / max(1, source.size) * fetched / parts
            line = f"{source.opened.name}: {sum(map(len, source.parts)):,} tokens"
            line += f" in {fetched} of {parts} files" * (fetched < parts)
            line += f", {quota / self.mixer.quotas.sum():.3%} of rows" * (len(self.sources) > 1)
            lines.append(f"{line}, {'about ' * (fetched < parts)}{epochs:.3g} epochs")
        return lines
