"""Tensor parallelism's first and last matmul of a part, each under its own collectives.

Tokens are cut into pieces, and one is multiplied while the next is gathered or the last is summed.
The ops take and give [batch, seq, width], in which each rank's run of a row follows the last's.
They are custom ops, so that the compiler keeps their order.
"""

import math
from typing import Any

import torch
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.merged_linear import joined

PIECES = 4
"""Only the first or the last piece's transfer has no matmul beside it."""


def _pieces(tokens: int) -> int:
    return math.gcd(tokens, PIECES)


def _by_rank(rows: Tensor, ranks: int) -> Tensor:
    """Return [ranks, tokens, width]. Only a batch of several rows is copied."""
    return rows.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(1, 2)


def _by_row(runs: Tensor, batch: int) -> Tensor:
    return runs.unflatten(1, (batch, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _gather_and_multiply(x: Tensor, matrix: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Return all ranks' rows times `matrix`, and those rows, as [pieces, ranks, piece, width]."""
    group, batch, x = torch_private.process_group_named(name), len(x), x.flatten(0, 1)
    parts = x.chunk(_pieces(len(x)))
    gathered = x.new_empty(len(parts), group.size(), *parts[0].shape)
    works = [
        torch_private.start_all_gather(whole.flatten(0, 1), part, group)
        for whole, part in zip(gathered, parts, strict=True)
    ]
    out = x.new_empty(group.size(), len(x), matrix.shape[1])
    for work, whole, result in zip(works, gathered, out.chunk(len(parts), 1), strict=True):
        work.wait()
        torch.bmm(whole, matrix.expand(len(whole), -1, -1), out=result)
    return _by_row(out, batch), gathered


@torch.library.custom_op("titanlite::overlapped_project", mutates_args=())
def gather_and_project(x: Tensor, weights: list[Tensor], ranks: int, name: str) -> Tensor:
    """Return the layers' results side by side, for all ranks' tokens."""
    return _gather_and_multiply(x, joined(weights).T, name)[0]


@torch.library.custom_op("titanlite::overlapped_project_backward", mutates_args=())
def _project_backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], name: str
) -> tuple[Tensor, Tensor]:
    """The input comes again under its own gradient's matmul, which leaves under the weights'."""
    group = torch_private.process_group_named(name)
    grad = _by_rank(grad, group.size()).flatten(0, 1)
    whole, grad_x = x.new_empty(len(grad), x.shape[2]), x.new_empty(x.shape)
    gathering = torch_private.start_all_gather(whole, x.flatten(0, 1), group)
    terms = grad @ joined(weights)
    summing = torch_private.start_reduce_scatter(grad_x.flatten(0, 1), terms, group)
    gathering.wait()
    grad_weights = grad.T @ whole
    summing.wait()
    return grad_x, grad_weights


@torch.library.custom_op("titanlite::overlapped_sum", mutates_args=())
def _multiply_and_sum(stand_in: Tensor, hidden: Tensor, weight: Tensor, name: str) -> Tensor:
    group, out = torch_private.process_group_named(name), hidden.new_empty(stand_in.shape)
    runs, sums = _by_rank(hidden, group.size()), out.flatten(0, 1)
    count, in_flight = _pieces(len(sums)), []
    for part, result in zip(runs.chunk(count, 1), sums.chunk(count), strict=True):
        terms = torch.bmm(part, weight.T.expand(len(part), -1, -1)).flatten(0, 1)
        in_flight.append((torch_private.start_reduce_scatter(result, terms, group), terms))
    for work, _ in in_flight:
        work.wait()
    return out


# An op saves its tensors after it has run, and a recomputation stops after the last that saves any.
# So this one saves for `_multiply_and_sum`, which is then not repeated at the end of a block.
@torch.library.custom_op("titanlite::overlapped_keep", mutates_args=())
def _keep(hidden: Tensor, weight: Tensor, ranks: int, name: str) -> Tensor:
    """Return a stand-in for the sum, with no memory, to receive its gradient."""
    return _stand_in(hidden, weight, ranks)


def _stand_in(hidden: Tensor, weight: Tensor, ranks: int, *_: str) -> Tensor:
    return hidden.new_empty_strided((len(hidden), hidden.shape[1] // ranks, len(weight)), (0, 0, 0))


@torch.library.custom_op("titanlite::overlapped_sum_backward", mutates_args=())
def _sum_backward(grad: Tensor, hidden: Tensor, weight: Tensor, name: str) -> tuple[Tensor, Tensor]:
    grad_hidden, gathered = _gather_and_multiply(grad, weight, name)
    by_piece = _by_rank(hidden, gathered.shape[1]).unflatten(1, (len(gathered), -1)).transpose(0, 1)
    return grad_hidden, gathered.flatten(0, 2).T @ by_piece.flatten(0, 2)


def project_and_scatter(hidden: Tensor, weight: Tensor, ranks: int, name: str) -> Tensor:
    """Return this rank's tokens of `hidden @ weight.T`, summed over the ranks."""
    stand_in = _keep(hidden, weight, ranks, name)
    return _multiply_and_sum(stand_in, hidden.detach(), weight.detach(), name)


@gather_and_project.register_fake
def _(x: Tensor, weights: list[Tensor], ranks: int, name: str) -> Tensor:
    return x.new_empty(len(x), ranks * x.shape[1], sum(map(len, weights)))


@_project_backward.register_fake
def _(grad: Tensor, x: Tensor, weights: list[Tensor], name: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(grad.shape[2], x.shape[2])


@_multiply_and_sum.register_fake
def _(stand_in: Tensor, *_: Any) -> Tensor:
    return stand_in.new_empty(stand_in.shape)


@_sum_backward.register_fake
def _(grad: Tensor, hidden: Tensor, weight: Tensor, name: str) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape)


def _save_project(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, _ranks, ctx.group = inputs
    ctx.save_for_backward(x, *weights)


def _backward_project(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *weights = ctx.saved_tensors
    grad_x, grad_weights = _project_backward(grad.contiguous(), x.contiguous(), weights, ctx.group)
    return grad_x, list(grad_weights.split([len(weight) for weight in weights])), None, None


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, weight, _ranks, ctx.group = inputs
    ctx.save_for_backward(hidden, weight)


def _backward_sum(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *_sum_backward(grad.contiguous(), *ctx.saved_tensors, ctx.group), None, None


_keep.register_fake(_stand_in)
gather_and_project.register_autograd(_backward_project, setup_context=_save_project)
_keep.register_autograd(_backward_sum, setup_context=_save_sum)
_multiply_and_sum.register_autograd(lambda _, grad: (grad, None, None, None))

SUM_OP = torch.ops.titanlite.overlapped_sum.default
