"""Expert parallelism: each rank holds some experts, and tokens travel to them.

A token goes to a rank once, however many of its experts live there, and one sum comes back.
Static dispatch sends buffers of a fixed size and reads nothing. If they overflow, the step's
statistics say so, and the step is run again with exact sizes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from titanlite.nn.config import ModelConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.dispatch import Dispatched, ExpertInputs
from titanlite.parallel.exchange import Route, collect, exchange_sizes, spread, wait
from titanlite.parallel.shards import distribute


def apply_expert_parallel(model: Decoder, mesh: DeviceMesh, capacity_factor: float) -> None:
    group, rank = mesh.get_group().group_name, mesh.get_local_rank()
    dispatcher = dispatcher_of(model.config, mesh.size(), capacity_factor, group, rank)
    for block in model.blocks.values():
        if block.is_moe:
            distribute(block.moe.experts, mesh, Shard(0))
            block.moe.dispatcher = dispatcher


def dispatcher_of(
    config: ModelConfig, peers: int, capacity_factor: float, group: str = "", rank: int = 0
) -> "AllToAllDispatcher":
    """Without a `group`, it can only say what its capacities are."""
    local_experts, chance = config.num_experts // peers, visit_chance(config, peers)
    return AllToAllDispatcher(group, peers, rank, local_experts, chance, capacity_factor)


def visit_chance(config: ModelConfig, peers: int) -> float:
    """Return the chance, under even routing, that a token has at least one expert on a given rank.

    With groups of experts this is an estimate, since a group is chosen for its high scores.
    """
    experts, open_share = config.num_experts, 1.0
    if peers % config.num_expert_groups == 0:  # The rank lies in one group, which must be chosen.
        open_share = config.num_limited_groups / config.num_expert_groups
    choices = round(experts * open_share)
    return open_share * (
        1 - math.comb(choices - experts // peers, config.top_k) / math.comb(choices, config.top_k)
    )


@dataclass(frozen=True)
class AllToAllDispatcher:
    group: str
    peers: int
    rank: int
    local_experts: int
    visit_chance: float
    capacity_factor: float

    def capacities(self, tokens: int, top_k: int) -> tuple[int, int]:
        """Return static dispatch's room: rows for each peer, and token-expert pairs on each rank."""
        rows = min(tokens, math.ceil(self.capacity_factor * self.visit_chance * tokens))
        most_pairs = self.peers * rows * min(top_k, self.local_experts)
        return rows, min(most_pairs, math.ceil(self.capacity_factor * tokens * top_k))

    def dispatch(
        self, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Dispatched:
        max_rows, max_pairs = self.capacities(*ids.shape)
        peers = torch.arange(self.peers, device=x.device)
        pairs = (ids // self.local_experts == peers[:, None, None]).sum(-1)  # [peers, tokens]
        wanted = pairs > 0
        counts = wanted.sum(1)
        capacity = max_pairs
        if context.exact_dispatch:
            # At least one row, if only a blank one, so that no kernel meets an empty tensor.
            sizes = counts.clamp(min=1)
            mine, theirs = exchange_sizes(
                torch.stack([sizes, pairs.sum(1)], 1), self.group
            ).mT.tolist()
            sent, received, capacity = mine[0], theirs[0], max(1, sum(theirs[1]))
        else:
            sizes = torch.full_like(counts, max_rows)
            sent = received = [max_rows] * self.peers
        places, blank = lay_out(wanted, sizes, sent, not context.exact_dispatch, ids.shape[1])
        route = Route(*places, sent, received, self.group, context.kernels.experts)

        # Ids travel as floats beside the scores, plus one, so that a blank row names no expert.
        choices = spread(torch.cat([scores, ids + 1], 1), route, blank)
        rows = spread(x, route)

        def receive() -> ExpertInputs:
            local, their_scores, here = local_inputs(wait(choices), self.rank, self.local_experts)
            overflow = (counts.max() > max_rows) | (here.sum() > max_pairs)
            context.outputs.add_stat("overflow", overflow.float())
            return ExpertInputs(wait(rows), local, their_scores, capacity)

        return Dispatched(receive, lambda out: collect(out, route))


def local_inputs(choices: Tensor, rank: int, local_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids and scores of `ExpertInputs`, and which of the pairs are for this rank."""
    scores, ids = choices.chunk(2, 1)
    local = ids.long() - 1 - rank * local_experts
    here = (local >= 0) & (local < local_experts)
    return local.masked_fill(~here, local_experts), scores.contiguous(), here


def lay_out(
    wanted: Tensor, sizes: Tensor, sent: list[int], is_static: bool, top_k: int
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Return a `Route`'s tensors for `sizes` rows to each peer, and which rows are only padding."""
    peers, tokens = wanted.shape
    through = wanted.cumsum(1)  # How many tokens up to each one go to the peer.

    def leading(table: Tensor) -> Tensor:
        if is_static:
            return table.flatten()
        return torch.cat([row[:size] for row, size in zip(table, sent, strict=True)])

    sources = leading(_where_reached(through, max(sent)))
    fits = wanted & (through <= sizes[:, None])
    slots = (through - 1 + (sizes.cumsum(0) - sizes)[:, None]) * fits
    visited = _where_reached(fits.T.contiguous().cumsum(1), min(top_k, peers))
    present = visited < peers
    slots = slots.T.gather(1, visited.clamp(max=peers - 1))
    return (sources.clamp(max=tokens - 1).int(), slots.int(), present), sources == tokens


def _where_reached(running_counts: Tensor, count: int) -> Tensor:
    """Return where each row first reaches 1, 2 and so on up to `count`, or else its length."""
    steps = torch.arange(1, count + 1, device=running_counts.device)
    return torch.searchsorted(running_counts, steps.repeat(len(running_counts), 1))
