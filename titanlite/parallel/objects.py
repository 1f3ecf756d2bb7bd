"""Python values between ranks, with no rank's sockets or memory growing by a copy for each other."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist


def gather_all(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank gets every rank's value, so it should be small."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def distinct(
    value: Any, group: dist.ProcessGroup | None, gather: Callable[[bytes], list[bytes]]
) -> list[tuple[Any, list[int]]]:
    """Return each value once, with the ranks that have it. `gather` brings all ranks' digests."""
    holders: dict[bytes, list[int]] = {}
    for rank, digest in enumerate(gather(hashlib.sha256(pickle.dumps(value)).digest())):
        holders.setdefault(digest, []).append(rank)
    found = []
    for ranks in holders.values():
        box = [value]
        if len(holders) > 1:
            dist.broadcast_object_list(box, group=group, group_src=ranks[0])
        found.append((box[0], ranks))
    return found


def gather_on_first(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """Rank 0 gets all values in order, along a tree. Gloo's own gather connects it to every rank."""
    values, rank = [value], group.rank()
    for child in _children(group):
        values += _receive(child, group)
    if rank:
        dist.send_object_list([values], group=group, group_dst=rank & (rank - 1))
    return [] if rank else values


def scatter_from_first(values: list[Any], group: dist.ProcessGroup) -> Any:
    """Give each rank its own of rank 0's `values`."""
    if rank := group.rank():
        values = _receive(rank & (rank - 1), group)
    for child in reversed(list(_children(group))):
        values, theirs = values[: child - rank], values[child - rank :]
        dist.send_object_list([theirs], group=group, group_dst=child)
    return values[0]


def _children(group: dist.ProcessGroup) -> Iterator[int]:
    """A rank's parent is its number without the lowest bit that is set."""
    rank, step = group.rank(), 1
    while not rank & step and rank + step < group.size():
        yield rank + step
        step *= 2


def _receive(rank: int, group: dist.ProcessGroup) -> list[Any]:
    box: list[Any] = [None]
    dist.recv_object_list(box, group=group, group_src=rank)
    return box[0]
