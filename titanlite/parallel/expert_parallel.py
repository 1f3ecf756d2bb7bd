"""Expert parallelism: each rank holds some experts, and tokens travel to them.

A token goes to a rank once, however many of its experts live there, and one sum comes back.
Buffers have the sizes that they were given before the step, so nothing is read. If they overflow,
the step's loads say so, and it is run again with exact sizes. `experts/` has the parts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from titanlite.config.schema import ActivationCheckpoint
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.experts import Experts
from titanlite.ops.experts.stages import ADAPTER_NAMES, options_of
from titanlite.parallel.collectives import Group, gather_sequence, scatter_sequence
from titanlite.parallel.experts import loads, operators
from titanlite.parallel.experts.lanes import Place
from titanlite.parallel.experts.operators import Link
from titanlite.parallel.shards import distribute
from titanlite.transforms.recompute import is_recomputed, is_recomputed_whole


def split_experts(model: Decoder, mesh: DeviceMesh) -> None:
    for block in model.blocks.values():
        if block.is_moe:
            distribute(block.moe.experts, mesh, Shard(0))


def link_layers(model: Decoder, place: Place, recompute: ActivationCheckpoint) -> dict[int, Link]:
    """Give each MoE layer its dispatcher."""
    links = {}
    for layer, block in model.blocks.items():
        if block.is_moe:
            links[layer] = Link(
                place,
                keeps_rows=not is_recomputed_whole(layer, recompute),
                keeps_projection=not is_recomputed(layer, recompute),
            )
            on_host = torch.empty(0, dtype=torch.int64, device="cpu")
            ticket = operators.ticket_for(links[layer], on_host, on_host.dtype)
            block.moe.dispatcher = AllToAllDispatcher(ticket)
            # Layers share their compiled code only if this is the same function in all of them.
            vars(block.moe.experts)["forward"] = _end_trip
    return links


@dataclass(frozen=True)
class AllToAllDispatcher:
    link: Tensor
    """A ticket, so that all layers share their compiled code."""

    def dispatch(
        self, experts: Experts, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Callable[[], Tensor]:
        named = {name: w for name, w in experts.weights()._asdict().items() if w is not None}
        named.update(zip(ADAPTER_NAMES, experts.adapters() or (), strict=False))
        inputs = {"x": x, "scores": scores, **named} if torch.is_grad_enabled() else {}
        wanted = [name for name, tensor in inputs.items() if tensor.requires_grad]
        options = options_of(context.kernels, experts.limit, experts.precision, bool(wanted))
        weights, sizes = list(named.values()), operators.size(ids, self.link, bool(wanted))
        ticket = operators.send(
            x, ids, scores, sizes, weights, names=list(named), wanted=wanted, **options._asdict()
        )
        return lambda: experts(x, ticket, *weights)


def _end_trip(x: Tensor, ticket: Tensor, *weights: Tensor) -> Tensor:
    """Takes the place of the experts' forward, once `x` is on its way."""
    stand_in = operators.turn(ticket, list(x.shape), x.dtype)
    return operators.end(stand_in, ticket.detach(), [weight.detach() for weight in weights])


def take_loads(links: Mapping[int, Link], layers: list[int], place: Place) -> loads.Loads:
    """Return what the links have counted, for all of the model's MoE `layers`. All ranks call this."""
    counted = {layer: link.demands for layer, link in links.items() if link.demands}
    nothing = torch.zeros(place.routes.even.shape, dtype=torch.int32, device=place.device)
    found, rows = {}, nothing[0, 0]
    if counted:
        found = dict(
            zip(counted, loads.measured_tables(list(counted.values()), place), strict=True)
        )
        rows = loads.tokens_sent([each for layer in counted.values() for each in layer], place)
    tables = torch.stack([found.get(layer, nothing) for layer in layers])
    dist.all_reduce(tables, dist.ReduceOp.MAX)
    room = sum(link.rows_sent for link in links.values())
    return loads.Loads(tables, rows, room)


@dataclass(frozen=True)
class GatheringDispatcher:
    """For the reference experts, which run on every token anyway. Each rank gets all of them."""

    group: Group

    def dispatch(
        self, experts: Experts, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Callable[[], Tensor]:
        x, ids, scores = (gather_sequence(each[None], self.group)[0] for each in (x, ids, scores))
        out = experts(x, ids - self.group.rank * len(experts.w13), scores, None, context.kernels)
        return lambda: scatter_sequence(out[None], self.group)[0]
