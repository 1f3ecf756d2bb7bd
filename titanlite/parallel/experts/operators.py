"""A trip as custom ops, so that autograd, recomputation and the compiler can all order it.

They see only a layer's input, its output and tickets: tensors of one element, each of which stands
for a Python object while its storage lives. The buffers and their sizes are in those objects. So
no change of capacity compiles anything, and nor does exact dispatch.

Forward is `size`, `send`, then whatever else the layer computes, then `turn` and `end`. Backward
runs the other way: `turn`'s starts the gradient's transfer, and `send`'s does the rest.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.experts.stages import OPTIONS_SCHEMA, Options
from titanlite.parallel.experts.lanes import Lanes, Place, lanes_of
from titanlite.parallel.experts.loads import exact_sizes
from titanlite.parallel.experts.rounds import LeanTrips
from titanlite.parallel.experts.trip import TRAVEL_HOME, Demand, Named, Trip, task_of, weights_of

_HELD: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Link:
    """What one layer's dispatch is told before a step, and what it has counted since."""

    place: Place
    keeps_rows: bool
    """Whether what arrived stays until backward. It does unless the whole block is recomputed."""
    keeps_projection: bool
    lanes: Lanes | None = None
    """Without them, dispatch is exact."""
    demands: list[Demand] = field(default_factory=list)
    rows_sent: int = 0
    has_been_lean: bool = False


@dataclass
class _Underway:
    link: Link
    lanes: Lanes
    trip: Trip | LeanTrips
    names: list[str]
    """Those of the weights."""


def ticket_for(value: object, like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Nothing else in a block has this dtype, so the compiler never reuses a ticket's storage."""
    ticket = like.new_empty(1, dtype=dtype)
    _HELD[ticket.untyped_storage()] = value
    return ticket


def held_by(ticket: Tensor) -> Any:
    return _HELD[ticket.untyped_storage()]


def _blank_ticket(first: Tensor, *_: Any, **__: Any) -> Tensor:
    return first.new_empty(1, dtype=torch.float64)


# This is apart from `send` so that recomputation can keep its result, and not read the host again.
@torch.library.custom_op("titanlite::trip_size", mutates_args=())
def size(ids: Tensor, link_ticket: Tensor, training: bool) -> Tensor:
    link: Link = held_by(link_ticket)
    keeps = training and link.keeps_rows
    lanes = link.lanes or lanes_of(exact_sizes(ids, link.place, keeps), link.place)
    link.has_been_lean |= training and lanes.sizes.is_lean
    return ticket_for((link, lanes), ids)


@torch.library.custom_op(
    "titanlite::trip_send",
    mutates_args=(),
    schema="(Tensor x, Tensor ids, Tensor scores, Tensor sizes, Tensor[] weights, "
    f"*, str[] names, str[] wanted, {OPTIONS_SCHEMA}) -> Tensor",
)
def send(
    x: Tensor, ids: Tensor, scores: Tensor, sizes: Tensor, weights: list[Tensor], **keywords: Any
) -> Tensor:
    """It takes the weights only because its backward finds their gradients."""
    link, lanes = held_by(sizes)
    names, wanted = keywords.pop("names"), keywords.pop("wanted")
    task = task_of(Options(**keywords), names, wanted, link.keeps_projection)
    # A recomputation that no backward of ours follows may never await what a `Trip` sends at once.
    may_be_dropped = not wanted and torch_private.is_in_backward()
    trip = (LeanTrips if lanes.sizes.is_lean or may_be_dropped else Trip)(
        x, ids, scores, lanes, task
    )
    return ticket_for(_Underway(link, lanes, trip, names), x)


# A recomputation stops after the last op that saves a tensor. This one saves the ticket, so that
# `end` is not run again.
@torch.library.custom_op("titanlite::trip_turn", mutates_args=())
def turn(ticket: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Return a stand-in for the output, with no memory, to receive the output's gradient."""
    return ticket.new_empty_strided(shape, [0] * len(shape), dtype=dtype)


@torch.library.custom_op("titanlite::trip_end", mutates_args=())
def end(stand_in: Tensor, ticket: Tensor, weights: list[Tensor]) -> Tensor:
    underway: _Underway = held_by(ticket)
    out = underway.trip.forward(*weights_of(dict(zip(underway.names, weights, strict=True))))
    if not torch_private.is_in_backward():  # A recomputation has been counted already.
        underway.link.demands.append(underway.trip.demand())
        underway.link.rows_sent += underway.lanes.rows_sent * underway.lanes.sizes.rounds
    return out


@torch.library.custom_op("titanlite::trip_send_gradient", mutates_args=())
def send_gradient(grad: Tensor, ticket: Tensor) -> Tensor:
    held_by(ticket).trip.send_gradient(grad)
    return _blank_ticket(grad)


@torch.library.custom_op(
    "titanlite::trip_backward",
    mutates_args=(),
    schema="(Tensor sent, Tensor ticket, Tensor[] weights, str[] names, str[] wanted, "
    "int[] shapes) -> Tensor[]",
)
def backward(
    sent: Tensor,
    ticket: Tensor,
    weights: list[Tensor],
    names: list[str],
    wanted: list[str],
    shapes: list[int],
) -> list[Tensor]:
    """`sent` only puts this after `send_gradient`. `shapes` is the tokens, their width and top-k."""
    underway: _Underway = _HELD.pop(ticket.untyped_storage())
    found: Named = {}
    named = dict(zip(names, weights, strict=True))
    at_home = underway.trip.backward(*weights_of(named), found)
    return [(found | at_home)[name] for name in wanted]


size.register_fake(_blank_ticket)
send.register_fake(_blank_ticket)
send_gradient.register_fake(_blank_ticket)


@turn.register_fake
def _(ticket: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return ticket.new_empty_strided(shape, [0] * len(shape), dtype=dtype)


@end.register_fake
def _(stand_in: Tensor, *_: Any) -> Tensor:
    return stand_in.new_empty(stand_in.shape)


@backward.register_fake
def _(
    sent: Tensor,
    ticket: Tensor,
    weights: list[Tensor],
    names: list[str],
    wanted: list[str],
    shapes: list[int],
) -> Any:
    tokens, width, top_k = shapes
    found = {name: each.new_empty(each.shape) for name, each in zip(names, weights, strict=True)}
    found["x"] = weights[0].new_empty(tokens, width)
    found["scores"] = weights[0].new_empty(tokens, top_k, dtype=torch.float32)
    return [found[name] for name in wanted]


def _save_send(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Tensor) -> None:
    x, ids, _scores, _sizes, weights = inputs
    ctx.names, ctx.wanted = keyword_only_inputs["names"], keyword_only_inputs["wanted"]
    ctx.shapes = [*x.shape, ids.shape[1]]
    ctx.save_for_backward(output, *weights)


def _send_backward(ctx: Any, sent: Tensor) -> tuple[Any, ...]:
    ticket, *weights = ctx.saved_tensors
    gradients = backward(sent, ticket, weights, ctx.names, ctx.wanted, ctx.shapes)
    found = dict(zip(ctx.wanted, gradients, strict=True))
    grad_x, grad_scores = (found.get(name) for name in TRAVEL_HOME)
    return grad_x, None, grad_scores, None, [found.get(name) for name in ctx.names]


def _save_turn(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


def _turn_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return send_gradient(grad.contiguous(), *ctx.saved_tensors), None, None


def _save_end(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weights = len(inputs[2])


def _end_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return grad, None, [None] * ctx.weights


send.register_autograd(_send_backward, setup_context=_save_send)
turn.register_autograd(_turn_backward, setup_context=_save_turn)
end.register_autograd(_end_backward, setup_context=_save_end)
