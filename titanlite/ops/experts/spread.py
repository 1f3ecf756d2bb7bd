"""Lays tokens out in the buffers that go to other ranks. A token takes one row for each peer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.backends import needs_triton


class Room(NamedTuple):
    """A buffer has `pieces` equal pieces, each with rows for every peer in turn.

    A peer's tokens are dealt to the pieces in turn. If there is an `own` peer, its rows are in
    no piece, and come last.
    """

    sizes: Tensor
    """[peers], int32: each peer's rows in one piece, or all of the own peer's."""
    piece_rows: int
    pieces: int
    own: int = -1
    own_rows: int = 0

    @property
    def rows(self) -> int:
        return self.pieces * self.piece_rows + self.own_rows


class Spread(NamedTuple):
    """Tokens for which there is no room are left out. `demand` still counts them."""

    sources: Tensor
    """[rows], int32: the token in each row. Padding has token 0."""
    ids: Tensor
    """[rows, top_k]: the token's choices among that peer's experts. Those on other peers, and all of
    the padding's, are absent."""
    scores: Tensor
    """[rows, top_k]: 0 for an absent choice."""
    slots: Tensor
    """[tokens, top_k], int32: the row of each choice."""
    present: Tensor
    """[tokens, top_k]: whether the choice has a row, and is the token's first one in that row."""
    demand: Tensor
    """[2, peers], int32: the tokens for each peer, and its token-expert pairs if every piece had
    as many as the fullest."""


def spread(ids: Tensor, scores: Tensor, experts: int, room: Room, backend: str) -> Spread:
    """Each peer has that many `experts`. An id past the last peer's marks an absent choice.

    `backend` is the experts', and does not change the result.
    """
    if needs_triton("experts", backend):
        from titanlite.ops.triton import spread as triton_spread

        return triton_spread.spread(ids, scores, experts, room)
    (tokens, top_k), peers = ids.shape, len(room.sizes)
    owners = ids // experts
    every = torch.arange(peers + 1, device=ids.device)
    pairs = (owners[:, None] == every[:, None]).sum(-1)
    visits = pairs > 0
    turn = visits.cumsum(0) - 1

    is_own = every == room.own
    sizes, pieces = F.pad(room.sizes, (0, 1)), torch.where(is_own, 1, room.pieces)
    shared = sizes.masked_fill(is_own, 0)
    starts = (shared.cumsum(0) - shared).masked_fill(is_own, room.pieces * room.piece_rows)
    piece, place = turn % pieces, turn // pieces
    fits = (place < sizes).gather(1, owners)
    slots = (starts + piece * room.piece_rows + place).gather(1, owners)
    is_repeat = (owners[:, :, None] == owners[:, None, :]).tril(-1).any(-1)

    # What does not fit goes to a spare row. Within a column, no other row is written twice.
    targets = slots.masked_fill(~fits, room.rows)

    def by_row(values: Tensor, padding: int) -> Tensor:
        return values.new_full((room.rows + 1, top_k), padding).scatter_(0, targets, values)[:-1]

    token = torch.arange(tokens, device=ids.device)[:, None].expand_as(ids)
    fullest = torch.stack([(pairs * (piece == each)).sum(0) for each in range(room.pieces)]).amax(0)
    return Spread(
        sources=by_row(token, 0).amax(1).int(),
        ids=by_row(ids % experts, experts),
        scores=by_row(scores, 0),
        slots=slots.masked_fill(~fits, 0).int(),
        present=fits & ~is_repeat,
        demand=torch.stack([visits.sum(0), fullest * pieces])[:, :peers].int(),
    )
