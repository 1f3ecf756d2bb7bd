"""One rank's share of a layer's sizes: which rows it exchanges with whom, piece by piece."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.ops.experts.spread import Room
from titanlite.parallel.experts.sizes import (
    OWN_PAIRS,
    OWN_RELAYED,
    PAIRS,
    RELAYED,
    SENT,
    Routes,
    Sizes,
)


class Place(NamedTuple):
    """A rank among those of its expert-parallel group."""

    routes: Routes
    group: dist.ProcessGroup
    hops: tuple[dist.ProcessGroup, ...]
    """For each hop, the ranks that it exchanges rows with."""
    device: torch.device


class Flight:
    """Tensors on their way. It holds what was sent, which must not be freed or written until then."""

    def __init__(
        self, sent: Sequence[Tensor], arriving: Sequence[Tensor], works: list[Any]
    ) -> None:
        self.sent, self.arriving, self.works = sent, arriving, works

    def wait(self) -> Sequence[Tensor]:
        """Have the stream wait, and hand the tensors over. The host goes on."""
        for work in self.works:
            work.wait()
        arrived, self.sent, self.arriving, self.works = self.arriving, (), (), []
        return arrived


class Exchange(NamedTuple):
    """An all-to-all, with the rows for each peer and from each on the way out."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def start(self, tensors: Sequence[Tensor], into: Sequence[Tensor] = ()) -> Flight:
        into = into or [each.new_empty(sum(self.received), each.shape[1]) for each in tensors]
        works = [
            dist.all_to_all_single(out, rows, self.received, self.sent, self.group, async_op=True)
            for out, rows in zip(into, tensors, strict=True)
        ]
        return Flight(tensors, into, works)

    def backwards(self) -> "Exchange":
        return Exchange(self.group, self.received, self.sent)


class Relay(NamedTuple):
    """The second hop, within a node."""

    exchange: Exchange
    room: Room
    experts: int
    """On each rank."""


class Lane(NamedTuple):
    """The way of one piece."""

    rows: slice
    """Its part of the buffer that the tokens are spread over."""
    first: Exchange | None
    """The own piece has none."""
    relay: Relay | None
    pairs: int
    """The room for its token-expert pairs on this rank."""


class Lanes(NamedTuple):
    sizes: Sizes
    room: Room
    experts: int
    """In each place that the first hop leads to."""
    lanes: list[Lane]
    """The own piece's comes first."""

    @property
    def rows_sent(self) -> int:
        """Count one round's rows to other ranks, padding included."""
        hops = [lane.first for lane in self.lanes if lane.first]
        hops += [lane.relay.exchange for lane in self.lanes if lane.relay]
        return sum(sum(hop.sent) - hop.sent[hop.group.rank()] for hop in hops)


def lanes_of(sizes: Sizes, place: Place) -> Lanes:
    routes, rank = place.routes, place.group.rank()
    places, here = routes.peers[0], place.hops[0].rank()
    in_place = routes.ranks // places

    def share(row: int, pieces: int) -> list[int]:
        """At least one row, if only padding, so that no kernel meets an empty tensor."""
        return [max(1, -(-int(size) // (pieces * sizes.rounds))) for size in sizes.table[row]]

    def relay(row: int, pieces: int) -> Relay | None:
        if in_place == 1:
            return None
        sent = share(row, pieces)[here * in_place : (here + 1) * in_place]
        exchange = Exchange(place.hops[1], sent, [sent[rank % in_place]] * in_place)
        return Relay(
            exchange, Room(_upload(sent, place.device), sum(sent), 1), routes.local_experts
        )

    held = share(SENT, routes.pieces)[:places]
    sent, received, own, own_rows = list(held), [held[here]] * places, -1, 0
    if routes.has_own_piece:
        own, own_rows = here, share(SENT, 1)[here]
        held[here], sent[here], received[here] = own_rows, 0, 0
    room = Room(_upload(held, place.device), sum(sent), routes.pieces, own, own_rows)
    first, second = Exchange(place.hops[0], sent, received), relay(RELAYED, routes.pieces)
    pairs, length = share(PAIRS, routes.pieces)[rank], room.piece_rows
    lanes = [
        Lane(slice(piece * length, (piece + 1) * length), first, second, pairs)
        for piece in range(routes.pieces)
    ]
    if routes.has_own_piece:
        rows = slice(room.rows - own_rows, room.rows)
        lanes.insert(0, Lane(rows, None, relay(OWN_RELAYED, 1), share(OWN_PAIRS, 1)[rank]))
    return Lanes(sizes, room, routes.local_experts * in_place, lanes)


def _upload(sizes: list[int], device: torch.device) -> Tensor:
    on_host = torch.tensor(sizes, dtype=torch.int32, pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)
