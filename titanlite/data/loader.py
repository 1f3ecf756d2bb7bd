"""Turns rows into microbatches, which another thread reads and pins ahead of time."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torchdata import nodes

from titanlite.data.marks import ID_BITS, STARTS, UNCOUNTED

STEPS_AHEAD = 2
IGNORE = -100


class Microbatch(NamedTuple):
    tokens: Tensor
    labels: Tensor
    positions: Tensor | None = None
    documents: Tensor | None = None

    def to(self, device: torch.device) -> "Microbatch":
        moved = [None if t is None else t.to(device, non_blocking=True) for t in self]
        return Microbatch(*moved)  # type: ignore[arg-type]


class Batch(NamedTuple):
    """One rank's part of a step."""

    microbatches: list[Microbatch]
    rows: int
    """The number of rows in the whole step, on all ranks."""
    tokens: int
    """The number of tokens in the whole step, on all ranks."""
    step: int = 0
    has_loss_masks: bool = False
    """Whether some labels of the step, on any rank, may not count."""


def to_microbatch(rows: np.ndarray, eos: int | None) -> Microbatch:
    """Split rows of seq_len + 1 tokens into inputs and labels.

    If `eos` is given, a new document starts after each such token, or with each example.
    """
    inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
    tokens = torch.from_numpy(inputs & ID_BITS)
    labels = torch.from_numpy(np.where(targets & UNCOUNTED, IGNORE, targets))
    if eos is None:
        return Microbatch(tokens, labels)
    is_start = np.ones(tokens.shape, dtype=bool)
    has_examples = inputs[:, :1] & STARTS
    is_start[:, 1:] = np.where(has_examples, inputs[:, 1:] & STARTS, inputs[:, :-1] == eos)
    offsets = np.append(np.flatnonzero(is_start), is_start.size)
    positions = np.arange(is_start.size) - np.repeat(offsets[:-1], np.diff(offsets))
    documents = torch.from_numpy(offsets.astype(np.int32))
    return Microbatch(tokens, labels, torch.from_numpy(positions).view_as(tokens), documents)


class Upcoming:
    """The batches in turn. A failure to read one is known a step early, while it can be saved."""

    def __init__(self, results: Iterator[tuple[Any, Exception | None]]) -> None:
        self.results = results
        self.batch: Any = None
        self.error: Exception | None = None
        """Why the batch after the last one taken cannot be read."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self.batch is None and self.error is None:
            self.batch, self.error = next(self.results)
        if self.error is not None:
            raise self.error
        batch = self.batch
        self.batch, self.error = next(self.results, (None, None))
        return batch


@contextlib.contextmanager
def prefetched(read: Callable[[int], Batch], steps: Iterable[int], pin: bool) -> Iterator[Upcoming]:
    """Yield `read(step)` for each step, computed on another thread."""
    closing = threading.Event()

    def read_or_error(step: int) -> tuple[Batch | None, Exception | None]:
        # torchdata would wrap the error's message in a traceback.
        try:
            return read(step), None
        except Exception as error:
            return None, error

    wanted = itertools.takewhile(lambda _: not closing.is_set(), steps)
    node = nodes.Prefetcher(nodes.IterableWrapper(map(read_or_error, wanted)), STEPS_AHEAD)
    results = iter(nodes.Loader(nodes.PinMemory(node) if pin else node))

    try:
        yield Upcoming(results)
    finally:
        # Let the threads finish: one that is inside PyTorch when Python exits aborts the process.
        closing.set()
        for _ in results:
            pass
