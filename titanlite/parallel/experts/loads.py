"""Measures loads, as the tables of `sizes.py`: after a step's passes, or exactly before one layer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from titanlite.parallel.collectives import ops
from titanlite.parallel.experts.lanes import Place
from titanlite.parallel.experts.sizes import OWN_PAIRS, OWN_RELAYED, PAIRS, RELAYED, SENT, Sizes
from titanlite.parallel.experts.trip import Demand


class Loads(NamedTuple):
    tables: Tensor
    """[layers, 5, ranks]: the greatest of any microbatch and group, the same on every rank."""
    rows: Tensor
    """The tokens that this rank sent to others."""
    room: int
    """The rows that carried them."""


def measured_tables(demands: Sequence[Sequence[Demand]], place: Place) -> Tensor:
    """Return this rank's view of some layers' loads, from a `Demand` for each microbatch of each."""
    routes, here = place.routes, place.hops[0].rank()
    first, relayed = _stacked([each.fullest for layer in demands for each in layer], place)
    own = int(routes.has_own_piece)
    tables = first.new_zeros(len(first), *routes.even.shape)
    tables[:, SENT, : routes.peers[0]] = first[:, 0]
    if relayed is None:
        tables[:, PAIRS] = first[:, 1]
        if own:
            tables[:, OWN_PAIRS, here] = first[:, 1, here]
            tables[:, PAIRS, here].zero_()
    else:
        node = tables[..., here * routes.peers[1] : (here + 1) * routes.peers[1]]
        node[:, RELAYED], node[:, PAIRS] = (relayed[:, own:].amax(1) * routes.pieces).unbind(1)
        if own:
            node[:, OWN_RELAYED], node[:, OWN_PAIRS] = relayed[:, 0].unbind(1)
    # A rank's pairs come from all of its group.
    pairs = torch.stack([tables[:, PAIRS], tables[:, OWN_PAIRS]])
    dist.all_reduce(pairs, group=place.group)
    tables[:, PAIRS], tables[:, OWN_PAIRS] = pairs
    return tables.unflatten(0, (len(demands), -1)).amax(1)


def tokens_sent(demands: Sequence[Demand], place: Place) -> Tensor:
    hops = zip(_stacked([each.total for each in demands], place), place.hops, strict=False)
    tokens = [(counts[..., 0, :], hop.rank()) for counts, hop in hops if counts is not None]
    return torch.stack([each.sum() - each[..., here].sum() for each, here in tokens]).sum()


def _stacked(passes: list[list[Tensor]], place: Place) -> tuple[Tensor, Tensor | None]:
    """Return the first hop's [passes, 2, places], and the second's [passes, pieces, 2, ranks]."""
    first = torch.stack([each[0] for each in passes])
    if len(place.hops) == 1:
        return first, None
    relayed = torch.stack([piece for each in passes for piece in each[1:]])
    return first, relayed.unflatten(0, (len(passes), -1))


def exact_sizes(ids: Tensor, place: Place, keeps: bool) -> Sizes:
    """Read this microbatch's load on the host: once, unless it must be cut into rounds."""
    routes, rounds = place.routes, 1
    while True:
        table = _exact_table(ids, place, rounds)
        needed = min(routes.rounds_for(table), len(ids))
        if needed <= rounds:
            is_over_budget = keeps and routes.fullness(table).max() > routes.budget
            return Sizes(table, rounds, rounds > 1 or bool(is_over_budget))
        rounds = needed


def _exact_table(ids: Tensor, place: Place, rounds: int) -> np.ndarray:
    routes = place.routes
    mine = torch.stack([_count(ids[first::rounds], place) for first in range(rounds)])
    gathered = ops.wait_tensor(
        ops.all_gather_into_tensor(mine, routes.ranks, place.group.group_name)
    )
    # By the sender's place on the first hop, its rank there, the round, the kind and the receiver.
    counts = gathered.cpu().numpy().reshape(routes.peers[0], -1, *mine.shape)
    relayed, pairs = np.split(counts[..., 1:, :], 2, axis=-2)
    table = np.zeros(routes.even.shape, np.int64)
    table[SENT] = counts[..., 0, :].max((0, 1, 2))
    by_piece = {(PAIRS, OWN_PAIRS): pairs.sum((0, 1)).max(0)}
    if len(place.hops) > 1:
        by_piece[RELAYED, OWN_RELAYED] = relayed.sum(0).max((0, 1))
    for (row, own_row), found in by_piece.items():
        table[row], table[own_row] = routes.pieces * found[:-1].max(0), found[-1]
    return rounds * table


def _count(ids: Tensor, place: Place) -> Tensor:
    """Count the tokens for each first place, and each piece's tokens and pairs for each rank."""
    routes, places = place.routes, place.routes.peers[0]
    ranks = torch.arange(routes.ranks, device=ids.device).view(places, -1, 1, 1)
    pairs = (ids // routes.local_experts == ranks).sum(-1, dtype=torch.int32)
    visits = pairs.any(1, keepdim=True)
    piece = (visits.cumsum(-1) - 1) % routes.pieces  # As `spread` deals them.
    if routes.has_own_piece:
        piece[place.hops[0].rank()].fill_(routes.pieces)
    by_piece = torch.stack([pairs * (piece == each) for each in range(routes.pieces + 1)])
    first = F.pad(visits.sum(-1).T, (0, routes.ranks - places))
    return torch.cat([first, (by_piece > 0).sum(-1).flatten(1), by_piece.sum(-1).flatten(1)])
