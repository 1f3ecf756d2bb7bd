"""Writes a run's tensors as torch.distributed.checkpoint would, and plans that only once.

The first save settles which rank writes each shard, and rank 0 builds the index. Later ones put the
same shards in the same places, so each rank only checks that, and rank 0 writes the same index.
"""

import contextlib
import gc
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite.checkpoint.index import Entry, file_of, index_files
from titanlite.files import sha256
from titanlite.parallel import objects
from titanlite.parallel.shards import local, locate


class Holding(NamedTuple):
    """What a rank has. Ranks of one pipeline stage have the same `tensors`."""

    tensors: list[tuple[str, Entry, bool]]
    """Each one's name, its entry, and whether it is a DTensor."""
    boxes: np.ndarray
    """[tensors, 2, dims]: the starts and sizes of the shards, padded with 0 and 1."""


def holding_of(tensors: Mapping[str, Tensor]) -> Holding:
    boxes = np.zeros((len(tensors), 2, max((t.dim() for t in tensors.values()), default=0)), int)
    boxes[:, 1], listed = 1, []
    for box, (name, tensor) in zip(boxes, tensors.items(), strict=True):
        region = locate(tensor)[1]
        box[:, : len(region)] = [s.start for s in region], [s.stop - s.start for s in region]
        entry = Entry(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        listed.append((name, entry, isinstance(tensor, DTensor)))
    return Holding(listed, boxes)


class Plan:
    """Rank 0's choice of one writer for each shard, however many ranks hold it."""

    def __init__(self, holdings: Sequence[Holding]) -> None:
        lists = {id(each.tensors): each.tensors for each in holdings}
        self.entries: dict[str, Entry] = {}
        for name, entry, _ in (tensor for listed in lists.values() for tensor in listed):
            self.entries.setdefault(name, entry)
        numbers = {name: number for number, name in enumerate(self.entries)}
        facts = {
            key: np.array([(numbers[n], split, 0 in e.shape) for n, e, split in each], int)
            for key, each in lists.items()
        }
        rows = np.concatenate([facts[id(each.tensors)].reshape(-1, 3) for each in holdings])
        number, is_split, is_empty = rows.T
        dims = max(1, *(each.boxes.shape[2] for each in holdings))
        boxes = np.concatenate([_padded(each.boxes, dims) for each in holdings])
        lengths = [len(each.tensors) for each in holdings]

        held = np.flatnonzero(boxes[:, 1].all(1) | is_empty)
        keys = np.column_stack([number, boxes[:, 0]])[held]
        order = np.lexsort(keys.T[::-1])
        held, keys = held[order], keys[order]
        firsts = np.flatnonzero(np.diff(keys, axis=0, prepend=-1).any(1))
        copies = np.diff(firsts, append=len(held))
        # Replicas take turns, which spreads the writing. A plain tensor is its first rank's.
        self.chosen = held[firsts + (number * is_split)[held[firsts]] % copies]
        self.counts = np.bincount(number[self.chosen], minlength=len(numbers)).tolist()
        self.ranks = np.repeat(np.arange(len(holdings)), lengths)[self.chosen]
        self.boxes = boxes[self.chosen].reshape(len(self.chosen), 2 * dims)
        is_written = np.zeros(len(boxes), bool)
        is_written[self.chosen] = True
        self.shares = np.split(is_written, np.cumsum(lengths)[:-1])
        """For each rank, which of its tensors it writes."""

    def index(self, places: Sequence[np.ndarray]) -> dict[str, bytes]:
        """`places` has each rank's offsets and lengths, as [tensors, 2]."""
        table = np.column_stack([self.ranks, np.concatenate(places)[self.chosen], self.boxes])
        with _without_collections():
            return index_files(self.entries, self.counts, table)


def _padded(boxes: np.ndarray, dims: int) -> np.ndarray:
    padding = np.broadcast_to([[0], [1]], (len(boxes), 2, dims - boxes.shape[2]))
    return np.concatenate([boxes, padding], 2)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Millions of new objects would set off one full collection after another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ShardWriter:
    """All ranks of the group call the same methods, on any thread. It uses no GPU stream."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.holding: Holding | None = None
        self.share = np.zeros(0, bool)
        self.places: np.ndarray = np.zeros(0)
        self.indexed_places: np.ndarray = np.zeros(0)
        self.plan: Plan | None = None
        self.index: dict[str, tuple[bytes, str]] = {}
        """On rank 0, each file's bytes and checksum."""

    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        """Plan anew, if any rank's tensors are not those of the last save."""
        now, before, group = holding_of(tensors), self.holding, self.group
        is_same = (
            before and before.tensors == now.tensors and np.array_equal(before.boxes, now.boxes)
        )
        if all(objects.gather_all(bool(is_same), group)):
            return
        kinds = objects.distinct(now.tensors, group, lambda key: objects.gather_all(key, group))
        lists = {rank: listed for listed, ranks in kinds for rank in ranks}
        if boxes := objects.gather_on_first(now.boxes, group):
            self.plan = Plan([Holding(lists[rank], each) for rank, each in enumerate(boxes)])
        self.share = objects.scatter_from_first(self.plan.shares if self.plan else [], group)
        self.holding, self.indexed_places = now, np.zeros(0)

    def write_shards(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, str]:
        """Write this rank's file, and return its checksum. It waits for no other rank."""
        name = file_of(self.group.rank())
        self.places = write_tensors(list(tensors.values()), self.share, folder / name)
        return {name: sha256(folder / name)}

    def update_index(self) -> None:
        is_same = np.array_equal(self.places, self.indexed_places)
        if all(objects.gather_all(is_same, self.group)):
            return
        places = objects.gather_on_first(self.places, self.group)
        if self.plan:
            files = self.plan.index(places)
            self.index = {n: (data, hashlib.sha256(data).hexdigest()) for n, data in files.items()}
        self.indexed_places = self.places

    def write_index(self, folder: Path) -> dict[str, str]:
        for name, (data, _) in self.index.items():
            with (folder / name).open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
        return {name: checksum for name, (_, checksum) in self.index.items()}


def write_tensors(tensors: Sequence[Tensor], is_written: np.ndarray, file: Path) -> np.ndarray:
    """Save some of the shards one after another. Return the offset and the length of each."""
    places = np.zeros((len(tensors), 2), int)
    with file.open("wb") as stream:
        for number in np.flatnonzero(is_written).tolist():
            shard, offset = local(tensors[number].detach()).cpu(), stream.tell()
            if shard.untyped_storage().nbytes() != shard.nbytes or not shard.is_contiguous():
                shard = shard.clone(memory_format=torch.contiguous_format)
            save_tensor(shard, stream)
            places[number] = offset, stream.tell() - offset
        stream.flush()
        os.fsync(stream.fileno())
    return places


def save_tensor(tensor: Tensor, stream: BinaryIO) -> None:
    try:
        torch.save(tensor, stream)
    except RuntimeError as error:
        # torch.save answers a failed write with an error of its own, about a file position.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
