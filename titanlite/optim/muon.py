"""Muon: each matrix steps along its orthogonalised momentum (Jordan et al., 2024).

The momentum is sharded like the weight. Only the orthogonalising needs a whole matrix, and one rank
does it. The step has the size of AdamW's, so AdamW's rate serves (Liu et al., arXiv:2502.16982).
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from titanlite.config.schema import Config
from titanlite.nn.roles import Role
from titanlite.ops.orthogonalize import orthogonalize, orthogonalize_each
from titanlite.optim.groups import ParameterGroup
from titanlite.optim.moments import MomentStore
from titanlite.parallel.mesh import World
from titanlite.parallel.owners import Owners
from titanlite.parallel.shards import local

MOMENTUM = "momentum_buffer"
ADAMW_RMS = 0.2
BATCH_ELEMENTS = 2**26
"""Outside the experts, a rank orthogonalises about this many elements at once."""


def is_for_muon(role: Role, weight: Tensor) -> bool:
    return role is Role.EXPERT or (role in (Role.MATRIX, Role.ROUTER) and weight.dim() == 2)


class _Member(NamedTuple):
    name: str
    weight: Any
    group: ParameterGroup


class _Batch(NamedTuple):
    """Weights of one shape, sharded alike."""

    members: list[_Member]
    owners: Owners
    stacked: int
    """The matrices that are stored as one, as an expert's gate and up are."""


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        groups: list[ParameterGroup],
        config: Config,
        model: nn.Module,
        world: World,
        backend: str,
    ) -> None:
        super().__init__(groups, {})
        self.momentum, self.is_invariant = config.optimizer.momentum, config.debug.layout_invariant
        self.dtype = getattr(torch, config.training.mixed_precision_param or config.training.dtype)
        self.device, self.store = world.device, MomentStore.of(config, backend)
        members = [
            _Member(name, weight, group)
            for group in self.param_groups
            for name, weight in zip(group["param_names"], group["params"], strict=True)
        ]
        for member in members:
            self.state[member.weight][MOMENTUM] = self.store.zeros_like(member.weight)
        self.batches = list(_batches(members, model, world))

    @torch.no_grad()
    def step(self, closure: Any = None, gradient_scale: float = 1.0) -> Any:
        for batch in self.batches:
            self._update(batch, gradient_scale)

    def _update(self, batch: _Batch, gradient_scale: float) -> None:
        members, owners, stacked = batch
        first = local(members[0].weight)
        directions = first.new_empty(len(members), *first.shape, dtype=self.dtype)
        for member, direction in zip(members, directions, strict=True):
            self._advance_momentum(member, gradient_scale, direction)

        matrices = len(members) * owners.shape[0]
        owned = owners.gather(directions.view(matrices, *owners.shape[1:]).to(self.device))
        rows, columns = members[0].weight.shape[-2] // stacked, members[0].weight.shape[-1]
        if len(owned):
            run = orthogonalize_each if self.is_invariant else orthogonalize
            owned = run(owned.view(-1, rows, columns)).view_as(owned)
        steps = owners.scatter(owned, matrices).view_as(directions).to(first.device)

        for (_, weight, group), step in zip(members, steps, strict=True):
            shard = local(weight).mul_(1 - group["lr"] * group["weight_decay"])
            self._add(shard, step, -group["lr"] * ADAMW_RMS * math.sqrt(max(rows, columns)), shard)

    def _advance_momentum(self, member: _Member, gradient_scale: float, direction: Tensor) -> None:
        """Write Nesterov's `direction`, times a factor that orthogonalising takes out again."""
        stored, gradient = self.state[member.weight][MOMENTUM], local(member.weight.grad)
        share = (1 - self.momentum) * gradient_scale
        momentum = self.store.take(stored).mul_(self.momentum)
        self._add(momentum, gradient, share, momentum)
        self._add(momentum, gradient, share / self.momentum, direction)
        self.store.put_back(stored, momentum, f"{member.name}/{MOMENTUM}/{member.group['updates']}")

    def _add(self, a: Tensor, b: Tensor, factor: float, out: Tensor) -> None:
        # A kernel may fuse the product and the sum, except in a shard's tail.
        if self.is_invariant:
            b, factor = b.float() * factor, 1
        torch.add(a, b, alpha=factor, out=out)


def _batches(members: list[_Member], model: nn.Module, world: World) -> Iterator[_Batch]:
    kinds = collections.defaultdict(list)
    for member in members:
        weight, (module, _, attribute) = member.weight, member.name.rpartition(".")
        stacked = getattr(model.get_submodule(module), "stacked_matrices", {}).get(attribute, 1)
        sharding = getattr(weight, "device_mesh", None), getattr(weight, "placements", None)
        kinds[stacked, weight.shape, sharding].append(member)
    for (stacked, shape, _), alike in kinds.items():
        owners = Owners(alike[0].weight, world)
        if len(shape) == 3:  # A layer's experts are one batch, unless some ranks would be idle.
            size = math.ceil(owners.largest_team / owners.most_matrices)
        else:
            size = owners.largest_team * max(1, BATCH_ELEMENTS // shape.numel())
        for start in range(0, len(alike), size):
            yield _Batch(alike[start : start + size], owners, stacked)
