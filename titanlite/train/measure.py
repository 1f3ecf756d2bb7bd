"""The step's one host read: every number in one tensor, summed over ranks and the same on each."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.nn.context import Tally
from titanlite.parallel.shards import local
from titanlite.train import allocator
from titanlite.train.report import Report
from titanlite.train.trainee import Trainee


class Measured:
    """A `Report` that is still on the device."""

    def __init__(self, trainee: Trainee, parts: dict[str, Tensor], notes: list[str]) -> None:
        self.names, self.moe_layers = trainee.names, trainee.model.shape.moe_layers
        self.notes = notes
        self.shapes = {name: part.shape for name, part in parts.items()}
        # fp64 holds counts and checksums exactly, so their sums do not depend on the order.
        self.packed = torch.cat([part.double().flatten() for part in parts.values()])
        if trainee.world.layout.ranks > 1:
            dist.all_reduce(self.packed)
        self.on_device = self._unpack(self.packed)

    def counts(self, layer: int) -> Tensor:
        return self.on_device["counts"][self.moe_layers.index(layer)]

    def read(self) -> Report:
        parts: dict[str, Any] = {
            name: part.numpy() for name, part in self._unpack(self.packed.cpu()).items()
        }
        notes = dict(zip(self.notes, parts.pop("notes").T, strict=True))
        return Report(self.names, self.moe_layers, **parts, notes=notes)

    def _unpack(self, packed: Tensor) -> dict[str, Tensor]:
        pieces = packed.split([shape.numel() for shape in self.shapes.values()])
        return {
            name: p.view(shape)
            for (name, shape), p in zip(self.shapes.items(), pieces, strict=True)
        }


@torch.no_grad()
def measure(trainee: Trainee, loss: Tensor, tally: Tally, notes: Mapping[str, float]) -> Measured:
    world, shape = trainee.world, trainee.model.shape
    losses = loss.new_zeros(world.layout.data)
    losses[world.data_rank] += loss

    routed = loss.new_zeros(len(shape.moe_layers), shape.num_experts + 4)
    for layer, (counts, *sums) in tally.entries:
        routed[shape.moe_layers.index(layer)] += torch.cat([counts, torch.stack(sums)])

    notes = {**notes, "allocator_waits": allocator.waits_so_far(loss.device)}
    host = torch.zeros(world.layout.ranks, len(notes), dtype=torch.float64, pin_memory=loss.is_cuda)
    host[world.rank] = torch.tensor(list(notes.values()), dtype=torch.float64)

    squares, checksums = _gradient_sums(trainee)
    parts = {
        "losses": losses,
        "squares": squares.to(loss.device, non_blocking=True),
        "checksums": checksums.to(loss.device, non_blocking=True),
        "counts": routed[:, :-4],
        "routers": routed[:, -4:],
        "notes": host.to(loss.device, non_blocking=True),
    }
    return Measured(trainee, parts, list(notes))


def _gradient_sums(trainee: Trainee) -> tuple[Tensor, Tensor]:
    parameters = trainee.optimizer.parameters
    if missing := [name for name, parameter in parameters.items() if parameter.grad is None]:
        raise RuntimeError(f"backward left no gradient on {', '.join(missing)}")
    gradients = {
        name: local(p.grad)
        for name, p in parameters.items()
        if p.grad is not None and trainee.world.holds_first_copy(name, p)
    }
    gradients = {name: gradient for name, gradient in gradients.items() if gradient.numel()}
    zero = torch.zeros((), device=next(trainee.model.parameters()).device)

    def in_order(values: list[Tensor], default: Tensor) -> Tensor:
        by_name = dict(zip(gradients, values, strict=True))
        return torch.stack([by_name.get(name, default) for name in trainee.names])

    norms = (
        torch._foreach_norm(list(gradients.values()), 2, dtype=torch.float32) if gradients else []
    )
    squares = in_order(list(norms), zero).double().square()
    if not trainee.fingerprints:
        return squares, zero.new_zeros(0)
    # Integer sums wrap around, and any order gives the same one.
    bits = [g.view(torch.int32 if g.itemsize == 4 else torch.int16) for g in gradients.values()]
    return squares, in_order([b.sum(dtype=torch.int32) for b in bits], zero.int())
