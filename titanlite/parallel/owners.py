"""Gives each matrix of sharded weights to one rank whole, and brings its result back in shards.

A weight is seen as [matrices, rows, columns], and only experts have more than one matrix. The ranks
that hold parts or copies of the same matrices are a team, and its members take a run of them each.
A team of one, as with experts that are sharded by expert, sends nothing.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite.parallel.collectives import ops as collectives
from titanlite.parallel.exchange import start_all_to_all, wait
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local


class Owners:
    """It serves all weights that are sharded like `weight`. All of a stage's ranks call it alike."""

    def __init__(self, weight: Tensor, world: World) -> None:
        self.world, self.rank = world, world.rank % world.stage_ranks
        self.starts, self.sizes, self.copies = _shards(weight, world)
        self.shape = tuple(self.sizes[self.rank].tolist())
        """That of this rank's shard."""
        assert math.prod(self.shape) == local(weight).numel(), "FSDP cuts a weight in another way"
        firsts = self.starts[:, 0]
        self.team: list[int] = np.flatnonzero(firsts == firsts[self.rank]).tolist()
        self.largest_team = int(np.count_nonzero(firsts == 0))
        self.most_matrices = int(self.sizes[0, 0])
        # An owner takes the parts of one copy: that which it holds a part of itself.
        self.partners = {rank for rank in self.team if self.copies[rank] == self.copies[self.rank]}

    def gather(self, shards: Tensor) -> Tensor:
        """Map this rank's shards of some matrices to those of them that it owns, whole."""
        if self.largest_team == 1:
            return shards
        counts = self._counts(len(shards))
        mine, each = counts[self.rank], math.prod(self.shape[1:])
        sent = {rank: counts[rank] * each for rank in self.partners}
        received = {rank: mine * self._area(rank) for rank in sorted(self.partners)}
        if len(self.partners) < len(self.team):
            runs = zip(counts, shards.split(list(counts.values())), strict=True)
            shards = torch.cat([run for rank, run in runs if rank in self.partners])
        arrived = self._exchange(shards, sent, received).split(list(received.values()))
        pieces = {
            tuple(self.starts[rank, :0:-1]): piece.view(mine, *self.sizes[rank, 1:].tolist())
            for rank, piece in zip(received, arrived, strict=True)
            if piece.numel()
        }
        if not pieces:
            return shards.new_empty(0)
        by_column = itertools.groupby(sorted(pieces), key=lambda corner: corner[0])
        strips = [torch.cat([pieces[corner] for corner in strip], 1) for _, strip in by_column]
        return torch.cat(strips, 2) if len(strips) > 1 else strips[0]

    def scatter(self, owned: Tensor, matrices: int) -> Tensor:
        """Undo `gather`, which was given that many `matrices`. Every copy gets its shards.

        An owner sends each replica one piece of a shard, and the replicas then gather the pieces. So
        it sends its matrices once, however many replicas there are.
        """
        if self.largest_team == 1:
            return owned
        replicas, area = self.world.layout.replicate, self._area(self.rank)
        sent = {rank: len(owned) * self._piece(rank) for rank in self.team}
        piece = self._piece(self.rank)
        received = {rank: count * piece for rank, count in self._counts(matrices).items()}
        if len(owned):
            in_first_replica = self.team[: len(self.team) // replicas]
            owned = torch.cat([self._pieces(owned, rank) for rank in in_first_replica], 1)
        shards = self._exchange(owned, sent, received)
        if replicas > 1 and shards.numel():
            group = self.world.whole_fsdp_mesh.get_group("replicate").group_name
            pieces = wait(collectives.all_gather_into_tensor(shards, replicas, group))
            shards = pieces.view(replicas, matrices, piece).transpose(0, 1).flatten(1)[:, :area]
        return shards.reshape(matrices, *self.shape[1:])

    def _counts(self, matrices: int) -> dict[int, int]:
        each, rest = divmod(matrices, len(self.team))
        return {rank: each + (place < rest) for place, rank in enumerate(self.team)}

    def _area(self, rank: int) -> int:
        return int(self.sizes[rank, 1:].prod())

    def _piece(self, rank: int) -> int:
        return -(-self._area(rank) // self.world.layout.replicate)

    def _pieces(self, matrices: Tensor, rank: int) -> Tensor:
        """Return that rank's shards of the matrices, as a row for each replica."""
        (_, row, column), (_, rows, columns) = self.starts[rank].tolist(), self.sizes[rank].tolist()
        shards = matrices[:, row : row + rows, column : column + columns].flatten(1)
        replicas, piece = self.world.layout.replicate, self._piece(rank)
        if padding := replicas * piece - rows * columns:
            shards = F.pad(shards, (0, padding))
        return shards.view(len(matrices), replicas, piece).transpose(0, 1).flatten(1)

    def _exchange(self, values: Tensor, sent: dict[int, int], received: dict[int, int]) -> Tensor:
        ranks, group = range(self.world.stage_ranks), self.world.stage_group.group_name
        incoming, outgoing = ([sizes.get(rank, 0) for rank in ranks] for sizes in (received, sent))
        return wait(start_all_to_all(values.flatten(), incoming, outgoing, group))


def _shards(weight: Any, world: World) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where each of the stage's ranks' shard starts, its size, and the copy that it is of.

    Tensor or expert parallelism splits a weight between neighbours, and FSDP cuts their parts.
    """
    ranks, missing = np.arange(world.stage_ranks), 3 - weight.dim()
    sizes = np.tile([*[1] * missing, *weight.shape], (len(ranks), 1))
    starts = np.zeros_like(sizes)
    if not isinstance(weight, DTensor):
        return starts, sizes, ranks
    names, in_copy = weight.device_mesh.mesh_dim_names or (), len(ranks) // world.layout.replicate
    degrees = dict(zip(names, weight.device_mesh.shape, strict=True))
    placements: dict[str, Any] = dict(zip(names, weight.placements, strict=True))
    neighbours = in_copy // degrees.get("shard", 1)
    inner, outer = ranks % neighbours, ranks % in_copy // neighbours
    for name, places in (("tensor", inner), ("expert", inner), ("shard", outer)):
        if name in names:
            dim = placements[name].dim + missing
            each = -(-sizes[:, dim] // degrees[name])
            offsets = np.minimum(places * each, sizes[:, dim])
            starts[:, dim] += offsets
            sizes[:, dim] = np.minimum(each, sizes[:, dim] - offsets)
    starts[sizes[:, 0] == 0, 0] = -1  # The ranks that hold no matrix are a team with no work.
    is_split = "tensor" in names or "expert" in names
    return starts, sizes, ranks // in_copy * neighbours + (0 if is_split else inner)
