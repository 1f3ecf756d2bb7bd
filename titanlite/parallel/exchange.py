"""Plain dispatch's rows to other ranks, and their sums back. Each is the other's gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite.ops.experts.rows import sum_present
from titanlite.parallel.collectives import ops as collectives


class Route(NamedTuple):
    """Which tokens go to which peer. Rows are ordered by peer, then by token."""

    sources: Tensor
    """[rows]: the token in each row that is sent."""
    slots: Tensor
    """[tokens, places]: the rows that each token is in."""
    present: Tensor
    """[tokens, places]: which of those slots are real."""
    sent: list[int]
    received: list[int]
    group: str
    backend: str
    """The experts', whose kernels also add up what comes back."""


def start_all_to_all(rows: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    """The result may be read only through `wait`. One rank alone needs no group."""
    if len(sent) == 1:
        return rows.contiguous()
    return collectives.all_to_all_single(rows.contiguous(), received, sent, group)


# These two are custom ops so that activation checkpointing can keep their results.
@torch.library.custom_op("titanlite::exchange_sizes", mutates_args=())
def exchange_sizes(sizes: Tensor, group: str) -> Tensor:
    """Swap the rows of [peers, n] and bring both to the host: exact dispatch's one read."""
    ones = [1] * len(sizes)
    return torch.stack(
        [sizes, collectives.wait_tensor(start_all_to_all(sizes, ones, ones, group))]
    ).cpu()


@torch.library.custom_op("titanlite::bring_home", mutates_args=())
def bring_home(
    rows: Tensor,
    slots: Tensor,
    present: Tensor,
    sent: list[int],
    received: list[int],
    group: str,
    backend: str,
) -> Tensor:
    back = collectives.wait_tensor(start_all_to_all(rows, sent, received, group))
    return sum_present(back, slots, present, backend)


@bring_home.register_fake
def _(rows: Tensor, slots: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(len(slots), rows.shape[1])


def _for_first_input(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The other inputs describe the route, and have no gradients."""
    return gradient, *(None for _ in ctx.needs_input_grad[1:])


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, blank: Tensor | None, *route: Any) -> Tensor:
        sources, slots, present, *ctx.peers = route
        ctx.save_for_backward(slots, present)
        rows = x.index_select(0, sources)
        if blank is not None:
            rows = rows.masked_fill(blank[:, None], 0)
        sent, received, group, _backend = ctx.peers
        return start_all_to_all(rows, received, sent, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _for_first_input(ctx, bring_home(grad, *ctx.saved_tensors, *ctx.peers))


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return collectives.wait_tensor(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *route: Any) -> Tensor:
        sources, slots, present, *ctx.peers = route
        ctx.save_for_backward(sources)
        return bring_home(rows, slots, present, *ctx.peers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sent, received, group, _backend = ctx.peers
        rows = start_all_to_all(grad.index_select(0, *ctx.saved_tensors), received, sent, group)
        return _for_first_input(ctx, collectives.wait_tensor(rows))


def spread(x: Tensor, route: Route, blank: Tensor | None = None) -> Tensor:
    """Start sending each token's row to its peers, with zeros in the `blank` rows."""
    return _Spread.apply(x, blank, *route)


def wait(x: Tensor) -> Tensor:
    return _Wait.apply(x)


def collect(rows: Tensor, route: Route) -> Tensor:
    """Send the rows back to where they came from, and add up each token's in a fixed order."""
    return _Collect.apply(rows, *route)


SIZES_OP = torch.ops.titanlite.exchange_sizes.default


def local_inputs(choices: Tensor, rank: int, local_experts: int) -> tuple[Tensor, Tensor]:
    """Return the ids and scores for this rank's experts. Padding gets the id after their last."""
    scores, ids = choices.chunk(2, 1)
    local = ids.long() - 1 - rank * local_experts
    return local.masked_fill(ids == 0, local_experts), scores.contiguous()


def lay_out(wanted: Tensor, size: int) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Return a `Route`'s tensors for `size` rows to each peer, and which rows are only padding.

    `wanted` is [peers, pairs], and each pair has one peer.
    """
    peers, pairs = wanted.shape
    through = wanted.cumsum(1)  # How many pairs up to each one go to the peer.
    steps = torch.arange(1, size + 1, device=wanted.device)
    sources = torch.searchsorted(through, steps.repeat(peers, 1)).flatten()
    fits = wanted & (through <= size)
    starts = torch.arange(peers, device=wanted.device)[:, None] * size
    slots = ((through - 1 + starts) * fits).sum(0)[:, None]
    return (sources.clamp(max=pairs - 1).int(), slots.int(), fits.any(0)[:, None]), sources == pairs
