"""How much of each kind of traffic a step waits for, at the card's and the links' full rates.

A kind is hidden under certain work. What outlasts that work is exposed, and so is the share that
the schedule has nothing to put beside.
"""

import collections
from typing import NamedTuple

from titanlite.parallel.overlapped_linear import PIECES
from titanlite.plan.cards import Card
from titanlite.plan.counts import OVERLAPPED_TENSOR
from titanlite.train.job import Job

IN_BACKWARD = 2 / 3


class Links(NamedTuple):
    """The seconds that some traffic takes on each link."""

    node: float
    network: float


def exposed_seconds(
    job: Job, card: Card, traffic: dict[str, Links], compute_s: float
) -> dict[str, float]:
    exposed: dict[str, float] = collections.defaultdict(float)
    for kind, links in traffic.items():
        # One collective uses both links at once. Two hops come one after the other.
        seconds, bare, cover = max(links), 1.0, 0.0
        if kind == "expert" and not job.config.debug.layout_invariant:
            seconds = sum(links) if job.layout.expert_nodes > 1 else seconds
            bare, cover = _bare_share_of_dispatch(job, links), _experts_seconds(job, card)
        elif kind == OVERLAPPED_TENSOR:  # Three of a part's five transfers go in pieces.
            kind, bare, cover = "tensor", 3 / 5 / PIECES, compute_s - _experts_seconds(job, card)
        elif kind == "fsdp" and job.layout.pipeline == 1:
            bare, cover = 1 / job.model.n_layers, compute_s
        elif kind == "replicate" and job.layout.pipeline == 1:
            bare, cover = (
                1 / job.model.n_layers,
                IN_BACKWARD * compute_s / job.batching.accumulation,
            )
        exposed[kind] += max(bare * seconds, seconds - max(0, cover))
    return dict(exposed)


def _bare_share_of_dispatch(job: Job, links: Links) -> float:
    """Return the share of dispatch's time that has no matmul beside it.

    Each half of the tokens makes four trips, and only the second half's way home in forward is
    bare. An own piece covers that too. Of the hops within a node, about half are.
    """
    first_hop = 0 if job.routes.has_own_piece else 1 / 8
    if job.layout.expert_nodes == 1 or not sum(links):
        return first_hop
    return (first_hop * links.network + links.node / 2) / sum(links)


def _experts_seconds(job: Job, card: Card) -> float:
    """Return a rank's time in routed and shared experts, forward and backward, in 16 bits."""
    model, tokens = job.model, job.batching.rows * job.seq_len / job.layout.ranks
    weights = 3 * model.dim * model.moe_inter_dim * (model.top_k + model.num_shared_experts)
    return 6 * weights * len(model.moe_layers) * tokens / card.tflops / 1e12
