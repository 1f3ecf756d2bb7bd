"""The step's one host read: every number in one tensor, summed over ranks and the same on each."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from titanlite import torch_private
from titanlite.errors import UserError
from titanlite.metrics.step_stats import StepStats, check_metric_name
from titanlite.nn.context import PROBES, ROUTING_STATS, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.parallel.experts.loads import Loads
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.runtime import allocator


class Notes(NamedTuple):
    names: list[str]
    values: Tensor
    """[ranks, names], with zeros for the other ranks."""


class StatsCollector:
    """Gathers a step's numbers on the device. Every rank must pack them in the same order."""

    def __init__(self, model: Decoder, names: list[str], world: World, checksums: bool) -> None:
        """`names` are those of the trained parameters, on all pipeline stages."""
        self.names, self.world, self.with_checksums = names, world, checksums
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.weights_device = next(model.parameters()).device
        self.moe_layers, self.num_experts = model.config.moe_layers, model.config.num_experts
        self.reporters: dict[str, int] | None = None
        """For each named loss and metric, the number of layers that report it."""

    def upload(self, notes: Mapping[str, float]) -> Notes:
        """`notes` are this rank's host values."""
        world, device = self.world, self.world.device
        notes = {**notes, "allocator_waits": allocator.waits_so_far(device)}
        size = world.layout.ranks, len(notes)
        host = torch.zeros(size, dtype=torch.float64, pin_memory=device.type == "cuda")
        host[world.rank] = torch.tensor(list(notes.values()), dtype=torch.float64)
        return Notes(list(notes), host.to(device, non_blocking=True))

    @torch.no_grad()
    def collect(
        self,
        loss: Tensor,
        outputs: Sequence[Outputs],
        notes: Notes,
        loads: Loads | None,
        shares: Mapping[str, Tensor],
        shared: Mapping[str, Tensor],
    ) -> "DeviceStats":
        """`outputs` has an entry for each microbatch. `shares` has this rank's part of some
        further fields, and `shared` those that all ranks know.
        """
        world, device = self.world, loss.device
        losses = self._losses(loss, outputs)

        gradients, zero = self._gradients(), torch.zeros((), device=self.weights_device)
        squares, checksums = self._squares(gradients, zero), self._checksums(gradients, zero)
        parts = {
            "losses": losses,
            "squares": squares.to(device, non_blocking=True),
            "checksums": checksums.to(device, non_blocking=True),
            **self._layer_sums(outputs, loss),
            "notes": notes.values,
            **shares,
        }
        if loads is not None:
            rows = [loads.rows.double(), loss.new_full((), loads.room)]
            parts["dispatch_rows"] = torch.stack(rows)
            shared = {**shared, "dispatch_loads": loads.tables}
        # Only one of the ranks adds those to the sum.
        parts |= {name: value * (world.rank == 0) for name, value in shared.items()}
        return DeviceStats(self, parts, notes.names)

    def on_host(self, parts: dict[str, np.ndarray]) -> dict[str, Any]:
        """Turn the parts, summed over the ranks, into fields of `StepStats`."""
        return parts

    def _losses(self, loss: Tensor, outputs: Sequence[Outputs]) -> Tensor:
        losses = loss.new_zeros(self.world.layout.data)
        losses[self.world.data_rank] += loss
        return losses

    def _layer_sums(self, outputs: Sequence[Outputs], like: Tensor) -> dict[str, Tensor]:
        """Add the microbatches' statistics. Those of other pipeline stages are zero here."""
        named = self._keys_by_name(outputs)
        sizes = {
            f"{layer}/{kind}": self.num_experts if kind == "expert_load" else 1
            for kind in ROUTING_STATS
            for layer in self.moe_layers
        }
        sizes |= {key: 1 for keys in named.values() for key in keys}
        if outputs and sizes:
            zeros = like.new_zeros(max(sizes.values()), dtype=torch.float32)
            values = [
                o.stats.get(k, zeros[:n]).flatten() for o in outputs for k, n in sizes.items()
            ]
            summed = torch.cat(values).view(len(outputs), -1).sum(0, dtype=torch.float64)
        else:
            summed = like.new_zeros(sum(sizes.values()))
        layers = len(self.moe_layers)
        lengths = layers * self.num_experts, layers, layers, *map(len, named.values())
        load, entropy, overflow, *by_name = summed.split(lengths)
        return {
            "expert_load": load.view(layers, self.num_experts),
            "router_entropy": entropy,
            "overflow": overflow,
            "named": torch.stack([each.sum() for each in by_name]) if by_name else summed[:0],
        }

    def _keys_by_name(self, outputs: Sequence[Outputs]) -> dict[str, list[str]]:
        """Sort this rank's keys by their names, which the ranks agree on in the first step."""
        mine = collections.defaultdict(list)
        for key in dict.fromkeys(key for each in outputs for key in each.stats):
            layer, _, name = key.partition("/")
            if not layer.isdecimal():
                mine[key].append(key)
            elif name not in ROUTING_STATS + PROBES:
                mine[name].append(key)
        if self.reporters is None:
            counts = collections.Counter({name: len(keys) for name, keys in mine.items()})
            of_stages = self.world.gather(counts)[:: self.world.stage_ranks]
            self.reporters = dict(sorted(sum(of_stages, collections.Counter()).items()))
            for name in self.reporters:
                check_metric_name(name)
        if late := mine.keys() - self.reporters.keys():
            raise UserError(
                f"the loss or metric {min(late)!r} was not reported in the first step. Report it "
                "in every step, on every rank."
            )
        return {name: mine[name] for name in self.reporters}

    def _gradients(self) -> dict[str, Tensor]:
        """Return the shards that this rank counts."""
        if missing := [name for name, p in self.parameters.items() if p.grad is None]:
            raise RuntimeError(f"backward left no gradient on {', '.join(missing)}")
        gradients = {
            name: local(p.grad)
            for name, p in self.parameters.items()
            if p.grad is not None and self.world.holds_first_copy(name, p)
        }
        gradients = {name: gradient for name, gradient in gradients.items() if gradient.numel()}
        # A list of two dtypes would take a launch for each tensor.
        return dict(sorted(gradients.items(), key=lambda item: item[1].itemsize))

    def _squares(self, gradients: dict[str, Tensor], zero: Tensor) -> Tensor:
        norms: list[Tensor] = []
        for _, alike in itertools.groupby(gradients.values(), key=lambda each: each.itemsize):
            norms += torch_private.foreach_norm(list(alike), 2, dtype=torch.float32)
        by_name = dict(zip(gradients, norms, strict=True))
        return self._in_order(by_name, zero).double().square()

    def _checksums(self, gradients: dict[str, Tensor], zero: Tensor) -> Tensor:
        if not self.with_checksums:
            return zero.new_zeros(0)
        # Integer sums wrap around, and any order gives the same one.
        sums = {
            name: each.view(torch.int32 if each.itemsize == 4 else torch.int16).sum(
                dtype=torch.int32
            )
            for name, each in gradients.items()
        }
        return self._in_order(sums, zero.int())

    def _in_order(self, values: dict[str, Tensor], zero: Tensor) -> Tensor:
        return torch.stack([values.get(name, zero) for name in self.names])


class DeviceStats:
    """A `StepStats` that is still on the device."""

    def __init__(
        self, collector: StatsCollector, parts: dict[str, Tensor], notes: list[str]
    ) -> None:
        self.collector, self.notes = collector, notes
        self.shapes = {name: part.shape for name, part in parts.items()}
        # fp64 holds counts and checksums exactly, so their sums do not depend on the order.
        self.packed = torch.cat([part.double().flatten() for part in parts.values()])
        if collector.world.layout.ranks > 1:
            dist.all_reduce(self.packed)

    def expert_load(self) -> dict[int, Tensor]:
        """Return each MoE layer's tokens per expert, in the whole step."""
        load = self._unpack(self.packed)["expert_load"]
        return dict(zip(self.collector.moe_layers, load, strict=True))

    def attention_peaks(self) -> Tensor:
        return self._unpack(self.packed)["attention_peaks"]

    def read(self) -> StepStats:
        collector = self.collector
        on_host = self._unpack(self.packed.cpu())
        parts = collector.on_host({name: part.numpy() for name, part in on_host.items()})
        notes = dict(zip(self.notes, parts.pop("notes").T, strict=True))
        sums = zip((collector.reporters or {}).items(), parts.pop("named").tolist(), strict=True)
        named = {name: total / layers for (name, layers), total in sums}
        return StepStats(collector.names, collector.moe_layers, **parts, named=named, notes=notes)

    def _unpack(self, packed: Tensor) -> dict[str, Tensor]:
        pieces = packed.split([shape.numel() for shape in self.shapes.values()])
        shaped = zip(self.shapes.items(), pieces, strict=True)
        return {name: piece.view(shape) for (name, shape), piece in shaped}
