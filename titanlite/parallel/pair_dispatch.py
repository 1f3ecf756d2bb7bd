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
from titanlite.nn.experts import Experts
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.routed import in_one_block, with_spare_rows
from titanlite.parallel.collectives import Group, swap
from titanlite.parallel.exchange import (
    Route,
    collect,
    exchange_sizes,
    lay_out,
    local_inputs,
    spread,
    wait,
)
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.parallel.local_weights import hiding
from titanlite.transforms.wrap import wrap

ALONE = Group("", 1, 0)


def apply_pair_dispatch(
    model: Decoder, group: Group, capacity_factor: float, sums: GradientSums
) -> list["PairDispatcher"]:
    """The experts are already split over `group`."""
    dispatchers = []
    for layer, block in model.blocks.items():
        if block.is_moe:
            experts, prefix = block.moe.experts, f"layers.{layer}.moe.experts."
            held = model.config.num_experts // group.size
            dispatcher = PairDispatcher(group, held, capacity_factor, experts, prefix, sums)
            block.moe.dispatcher = dispatcher
            wrap(experts, dispatcher.by_source)
            dispatchers.append(dispatcher)
    return dispatchers


@dataclasses.dataclass
class PairDispatcher:
    group: Group
    local_experts: int
    capacity_factor: float
    experts: Experts
    prefix: str
    sums: GradientSums
    is_exact: bool = True
    """Whether it reads the sizes on the host."""

    def dispatch(
        self, experts: Experts, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Callable[[], Tensor]:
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
            if self.is_exact:
                room = int(exchange_sizes(most.expand(peers, 1), group).max())
        sizes = [with_spare_rows(room)] * peers
        (pairs, slots, present), blank = lay_out(wanted, sizes[0])
        of_pairs = Route(pairs, slots, present, sizes, sizes, group, context.kernels.experts)
        of_tokens = of_pairs._replace(
            sources=pairs // top_k, slots=slots.view_as(ids), present=present.view_as(ids)
        )
        # Ids travel as floats beside the scores, plus one, so that a blank row names no expert.
        choices = spread(torch.stack([scores, ids + 1], -1).flatten(0, 1), of_pairs, blank)
        rows = spread(x, of_tokens)

        def finish() -> Tensor:
            their_ids, their_scores = local_inputs(wait(choices), rank, self.local_experts)
            out = experts(wait(rows), their_ids, their_scores, sizes[0], context.kernels)
            return self._biased(collect(out, of_tokens), ids, scores)

        return finish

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
