"""The training data as numbered rows.

Row g is a pure function of the data, the seed, the run's timeline and g.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite import plugins
from titanlite.config.schema import Config, Source, Training
from titanlite.data.examples import Examples
from titanlite.data.formats import ReadOptions
from titanlite.data.mix import quotas
from titanlite.data.origins import Place
from titanlite.data.plugin_source import PluginRows, PluginSource
from titanlite.data.positions import SourcePositions
from titanlite.data.skips import Skips
from titanlite.data.sources import Opener
from titanlite.data.timeline import Stretch
from titanlite.data.token_source import ShuffledRows, TokenSource


class Corpus:
    def __init__(self, config: Config, opener: Opener) -> None:
        """Open the first part of each source. Call `follow` before reading."""
        self.seed, listed = config.debug.seed, sources_of(config.training)
        self.quotas = quotas([source.weight for source in listed])
        self.sources = [_open(source, config, opener) for source in listed]
        self.labels = labels_of(
            [given.name or s.name for given, s in zip(listed, self.sources, strict=True)]
        )
        self.skips = Skips(config.training.skip_rows or ())

    def follow(self, stretches: Sequence[Stretch], slots: Sequence[int], last_row: int) -> None:
        """Fetch enough for the rows before `last_row`.

        A source's slot is its place in the stretches' quotas, and decides its shuffle. It keeps that
        in a branch, which may list the sources otherwise.
        """
        count = max(*(len(each.quotas) for each in stretches), max(slots) + 1)
        self.positions = SourcePositions(stretches, count, self.skips)
        self.slots, self.last_row = slots, last_row
        self.source_in_slot = np.full(count, -1)
        self.source_in_slot[list(slots)] = range(len(slots))
        self.readers = {
            slot: self._readers(source, slot)
            for source, slot in zip(self.sources, slots, strict=True)
        }

    @property
    def identity(self) -> list[dict[str, object]]:
        return [
            {"content": s.identity["content"], "quota": quota, "held_out": s.identity["held_out"]}
            for s, quota in zip(self.sources, self.quotas, strict=True)
        ]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.identity).encode()).hexdigest()[:16]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return these rows of one step, as [len(numbers), seq_len + 1] token ids and marks."""
        seq_len = self.positions.span_of(int(numbers[0])).seq_len
        slots, ordinals = self.positions.locate(numbers)
        rows = np.empty((len(numbers), seq_len + 1), np.int64)
        for slot in set(slots.tolist()):
            rows[slots == slot] = self.readers[slot][seq_len].read(ordinals[slots == slot])
        return rows

    def places(self, number: int) -> list[Place]:
        """Say where a row's tokens lie in its source's files."""
        (slot,), (ordinal,) = (each.tolist() for each in self.positions.locate(np.array([number])))
        return self.readers[slot][self.positions.span_of(number).seq_len].places(ordinal)

    def sources_of_rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return the index of each one's source in the config's list."""
        return self.source_in_slot[self.positions.locate(numbers)[0]]

    def has_loss_masks(self, row: int) -> bool:
        """Whether a source of examples has a share of the mix at that row."""
        shares = self.positions.span_of(row).mix.quotas[self.slots]
        return any(s.has_loss_masks and n for s, n in zip(self.sources, shares, strict=True))

    def epochs(self, rows: int) -> list[float | None]:
        """Return how often the first `rows` rows go through each source. A plug-in's has no end."""
        taken = self.positions.taken(rows)
        return [
            sum(
                reader.epochs(taken[seq_len][slot])
                for seq_len, reader in self.readers[slot].items()
                if isinstance(reader, ShuffledRows) and seq_len in taken
            )
            if isinstance(source, TokenSource)
            else None
            for source, slot in zip(self.sources, self.slots, strict=True)
        ]

    def describe(self) -> Iterator[str]:
        given = np.sum(list(self.positions.taken(self.last_row).values()), 0)
        shares = self.positions.spans[0].mix.quotas if len(self.positions.spans) == 1 else given
        for source, slot, epochs in zip(
            self.sources, self.slots, self.epochs(self.last_row), strict=True
        ):
            share = f", {shares[slot] / shares.sum():.3%} of rows" if len(self.sources) > 1 else ""
            if isinstance(source, PluginSource):
                yield f"{source.name}: {given[slot]:,} rows from a plug-in{share}"
                continue
            yield source.describe(share, epochs or 0.0)
            for seq_len, reader in self.readers[slot].items():
                first = (
                    reader.parts[0] if isinstance(reader, ShuffledRows) and reader.parts else None
                )
                if isinstance(first, Examples):
                    yield f"{source.name}: {first.describe(seq_len)}"

    def _readers(
        self, source: TokenSource | PluginSource, slot: int
    ) -> dict[int, ShuffledRows | PluginRows]:
        needed = self.positions.taken(self.last_row)
        if isinstance(source, PluginSource):
            return {seq_len: source.rows(seq_len) for seq_len in needed if needed[seq_len][slot]}
        readers: dict[int, ShuffledRows] = {}
        for *_, seq_len, _, before in self.positions.spans:
            if seq_len in needed and seq_len not in readers:
                key = f"{self.seed}/{slot}" + (f"/rows of {seq_len}" if readers else "")
                # A new length starts with the files that no other has begun.
                unread = [each.next_unread_part(before[n][slot]) for n, each in readers.items()]
                first = max(unread, default=0) % source.opened.part_count
                readers[seq_len] = ShuffledRows(source, seq_len, first, needed[seq_len][slot], key)
        return dict(readers)


def sources_of(training: Training) -> list[Source]:
    return training.sources or [
        Source(dataset=training.dataset, dataset_path=training.dataset_path)
    ]


def labels_of(names: Sequence[str]) -> list[str]:
    """Return the sources' names in the metrics. Those that are alike get their index."""
    return [f"{name}#{n}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def _open(source: Source, config: Config, opener: Opener) -> TokenSource | PluginSource:
    training, name = config.training, source.dataset or ""
    if not source.dataset_path and name.lower() in plugins.SOURCES:
        return PluginSource(name, config, opener)
    opened = opener.open(name, source.dataset_path, read_options(training, source))
    return TokenSource(opened, training.holdout)


def read_options(training: Training, source: Source) -> ReadOptions:
    return ReadOptions(
        source.text_field or training.text_field,
        training.skip_bad_lines,
        source.input_format or training.input_format,
        source.token_dtype or training.token_dtype,
        tuple(source.example_fields or training.example_fields or ()),
        bool(training.pack_examples),
    )
