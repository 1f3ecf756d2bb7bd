"""The training data as numbered rows. Row g is a pure function of the data, the seed and g."""

import hashlib
import math

import numpy as np

from titanlite import plugins
from titanlite.config.schema import Config, Source, Training
from titanlite.data.formats import ReadOptions
from titanlite.data.mix import SourceMix
from titanlite.data.order import shuffled
from titanlite.data.plugin_source import PluginSource
from titanlite.data.sources import Opened, Opener
from titanlite.errors import UserError


class TokenSource:
    """One source's rows, in a new order each epoch.

    The first epoch takes the parts in turn and shuffles within each, so that fetching another part
    changes no earlier row. Later epochs, which need every part, shuffle across them.
    """

    def __init__(self, opened: Opened, config: Training, needed: int, key: str) -> None:
        self.opened, self.seq_len, self.key = opened, config.seq_len, key
        first = next(opened.parts)
        kept = len(first) - math.ceil(len(first) * config.holdout)
        self.parts, self.holdout = [first[:kept]], first[kept:]
        self.identity = {"content": opened.fingerprint, "held_out": len(self.holdout)}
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
        """Return the rows at these positions in the source's shuffled, repeating order."""
        epochs, index = np.divmod(ordinals, self.size)
        assert len(self.parts) == self.opened.part_count or not epochs.any(), "not fetched"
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
        rows = np.empty((len(index), self.seq_len + 1), np.int64)
        parts = self._part_of(index).tolist()
        for row, number, part in zip(rows, index.tolist(), parts, strict=True):
            self.parts[part].read((number - int(self.starts[part])) * self.seq_len, row)
        return rows

    def describe(self, needed: int, share: str) -> str:
        fetched, parts = len(self.parts), self.opened.part_count
        epochs = needed / max(1, self.size) * fetched / parts
        tokens = f"{self.opened.name}: {sum(map(len, self.parts)):,} tokens"
        how = f". Read {self.opened.read_as}"
        if fetched < parts:
            return f"{tokens} in {fetched} of {parts} files{share}, about {epochs:.3g} epochs{how}"
        return f"{tokens}{share}, {epochs:.3g} epochs{how}"

    def _part_of(self, index: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, index, side="right") - 1


class Corpus:
    def __init__(self, config: Config, opener: Opener, rows: int) -> None:
        """Open the sources, fetching enough of each for the first `rows` rows."""
        training = config.training
        default = Source(dataset=training.dataset, dataset_path=training.dataset_path)
        sources = training.sources or [default]
        self.seq_len = training.seq_len
        self.mix = SourceMix([source.weight for source in sources])
        self.needed = self.mix.counts(rows)
        self.sources = [
            _open(source, config, opener, needed, key=f"{config.debug.seed}/{number}")
            for number, (source, needed) in enumerate(zip(sources, self.needed, strict=True))
        ]

    @property
    def identity(self) -> list[dict[str, object]]:
        pairs = zip(self.sources, self.mix.quotas.tolist(), strict=True)
        return [
            {"content": s.identity["content"], "quota": quota, "held_out": s.identity["held_out"]}
            for s, quota in pairs
        ]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.identity).encode()).hexdigest()[:16]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return the rows with these numbers, as [len(numbers), seq_len + 1] token ids."""
        sources, ordinals = self.mix.locate(numbers)
        rows = np.empty((len(numbers), self.seq_len + 1), np.int64)
        for source in set(sources.tolist()):
            rows[sources == source] = self.sources[source].read(ordinals[sources == source])
        return rows

    def describe(self) -> list[str]:
        is_mix, shares = len(self.sources) > 1, self.mix.quotas / self.mix.quotas.sum()
        return [
            source.describe(needed, f", {share:.3%} of rows" if is_mix else "")
            for source, needed, share in zip(self.sources, self.needed, shares, strict=True)
        ]


def _open(
    source: Source, config: Config, opener: Opener, needed: int, key: str
) -> TokenSource | PluginSource:
    training, name = config.training, source.dataset or ""
    if not source.dataset_path and (build := plugins.SOURCES.get(name.lower())):
        row = build(config, opener.tokenizer)
        return PluginSource(name, row, training.seq_len, opener.vocab_size)
    opened = opener.open(name, source.dataset_path, read_options(training, source))
    return TokenSource(opened, training, needed, key)


def read_options(training: Training, source: Source) -> ReadOptions:
    return ReadOptions(
        source.text_field or training.text_field,
        training.skip_bad_lines,
        source.input_format or training.input_format,
        source.token_dtype or training.token_dtype,
    )
