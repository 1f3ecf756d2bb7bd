"""Dispatch whose bits do not depend on the expert degree, for `debug.layout_invariant`.

Each token-expert pair is a row of its own, with or without expert parallelism. The experts run once
for each rank that sent rows, so an expert sees the rows of one microbatch, in their order at home.
A token's results are added at home, in the order of its choices.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.dispatch import Dispatched, ExpertInputs
from titanlite.nn.moe import Experts
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.routed import in_one_block, with_spare_rows
from titanlite.parallel.collectives import Group, swap
from titanlite.parallel.exchange import Route, collect, exchange_sizes, spread, wait
from titanlite.parallel.expert_parallel import lay_out, local_inputs
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.parallel.local_weights import hiding
from titanlite.transforms.wrap import wrap

ALONE = Group("", 1, 0)


def apply_pair_dispatch(
    model: Decoder, group: Group, capacity_factor: float, sums: GradientSums
) -> None:
    """The experts are already split over `group`."""
    for layer, block in model.blocks.items():
        if block.is_moe:
            experts, prefix = block.moe.experts, f"layers.{layer}.moe.experts."
            held = model.config.num_experts // group.size
            dispatcher = PairDispatcher(group, held, capacity_factor, experts, prefix, sums)
            block.moe.dispatcher = dispatcher
            wrap(experts, dispatcher.by_source)


@dataclasses.dataclass(frozen=True)
class PairDispatcher:
    group: Group
    local_experts: int
    capacity_factor: float
    experts: Experts
    prefix: str
    sums: GradientSums

    def dispatch(
        self, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Dispatched:
        group, peers, rank, top_k = self.group.name, self.group.size, self.group.rank, ids.shape[1]
        owners = ids.flatten() // self.local_experts
        wanted = owners == torch.arange(peers, device=x.device)[:, None]
        room = ids.numel()
        if peers > 1:
            room, most = (
                min(room, math.ceil(self.capacity_factor * room / peers)),
                wanted.sum(1).max(),
            )
            context.outputs.add_stat("overflow", (most > room).float())
            if context.exact_dispatch:
                room = int(exchange_sizes(most.expand(peers, 1), group).max())
        sizes = [with_spare_rows(room)] * peers
        places = lay_out(wanted, owners.new_full((peers,), sizes[0]), sizes, True, top_k=1)
        (pairs, slots, present), blank = places
        of_pairs = Route(pairs, slots, present, sizes, sizes, group, context.kernels.experts)
        of_tokens = of_pairs._replace(
            sources=pairs // top_k, slots=slots.view_as(ids), present=present.view_as(ids)
        )
        choices = spread(torch.stack([scores, ids + 1], -1).flatten(0, 1), of_pairs, blank)
        rows = spread(x, of_tokens)

        def receive() -> ExpertInputs:
            their_ids, their_scores, _ = local_inputs(wait(choices), rank, self.local_experts)
            return ExpertInputs(wait(rows), their_ids, their_scores, sizes[0])

        return Dispatched(receive, lambda out: self._biased(collect(out, of_tokens), ids, scores))

    def by_source(
        self,
        forward: Callable[..., Tensor],
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        capacity: int,
        kernels: Kernels,
    ) -> Tensor:
        names = [name for name, _ in self.experts.named_parameters() if name != "b2"]
        results = []
        for source in zip(
            x.split(capacity), ids.split(capacity), scores.split(capacity), strict=True
        ):
            with hiding(
                self.experts, {name: self._stand_in(name) for name in names} | {"b2": None}
            ):
                results.append(forward(*source, capacity, in_one_block(kernels)))
        return torch.cat(results) if len(results) > 1 else results[0]

    def _biased(self, out: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """The output bias is one matmul over all experts, so it is fetched and added at home."""
        if self.experts.b2 is None:
            return out
        bias = torch.cat([self._stand_in("b2") for _ in range(self.group.size)])
        if self.group.size > 1:
            bias = swap(bias.view(1, -1), self.group, split=1, join=1).view_as(bias)
        gates = scores.new_zeros(len(ids), len(bias)).scatter(1, ids, scores)
        return torch.addmm(out, gates.to(out.dtype), bias)

    def _stand_in(self, name: str) -> Tensor:
        return self.sums.stand_in(self.prefix + name, getattr(self.experts, name))
