"""Collectives along a dimension, each with its gradient.

Each forward ends in a view, which is a new tensor. Compiled, PyTorch 2.11 drops the gradient of a
Function's result that is also one of its intermediates, as after a `contiguous` with nothing to do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from titanlite import torch_private

ops = torch_private.functional_collectives()


class Group(NamedTuple):
    """A process group as plain values, which torch.compile can hold."""

    name: str
    size: int
    rank: int
    adds_in_rank_order: bool = False

    @staticmethod
    def of(mesh: DeviceMesh) -> "Group":
        return Group(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())


def _join(stacked: Tensor, size: int, dim: int) -> Tensor:
    """Put the ranks' parts, which come one after another, side by side along `dim`."""
    return stacked.unflatten(0, (size, -1)).movedim(0, dim).contiguous().flatten(dim, dim + 1)


def _stack(x: Tensor, size: int, dim: int) -> Tensor:
    return x.unflatten(dim, (size, -1)).movedim(dim, 0).flatten(0, 1).contiguous()


def _gather(x: Tensor, name: str, size: int) -> Tensor:
    return _join(ops.wait_tensor(ops.all_gather_into_tensor(x.contiguous(), size, name)), size, 1)


def _scatter(x: Tensor, name: str, size: int) -> Tensor:
    summed = ops.wait_tensor(ops.reduce_scatter_tensor(_stack(x, size, 1), "sum", size, name))
    return summed.view_as(summed)


def _scatter_in_rank_order(x: Tensor, name: str, size: int) -> Tensor:
    """NCCL adds in an order that depends on where the ranks are. This sends as many bytes."""
    sizes = [len(x)] * size
    parts = ops.wait_tensor(ops.all_to_all_single(_stack(x, size, 1), sizes, sizes, name))
    return parts.unflatten(0, (size, -1)).sum(0)


def _swap(x: Tensor, name: str, size: int, split: int, join: int) -> Tensor:
    sizes = [len(x)] * size
    return _join(
        ops.wait_tensor(ops.all_to_all_single(_stack(x, size, split), sizes, sizes, name)),
        size,
        join,
    )


def _along_sequence(gathers: bool, in_rank_order: bool) -> Callable[[Tensor, str, int], Tensor]:
    if gathers:
        return _gather
    return _scatter_in_rank_order if in_rank_order else _scatter


class _AlongSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, size: int, gathers: bool, in_order: bool) -> Tensor:
        ctx.group, ctx.gathers, ctx.in_order = (name, size), gathers, in_order
        return _along_sequence(gathers, in_order)(x, name, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reverse = _along_sequence(not ctx.gathers, ctx.in_order)
        return reverse(grad, *ctx.group), None, None, None, None


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, size: int, split: int, join: int) -> Tensor:
        ctx.reverse = name, size, join, split
        return _swap(x, name, size, split, join)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _swap(grad, *ctx.reverse), None, None, None, None


def gather_sequence(x: Tensor, group: Group) -> Tensor:
    """Join the ranks' runs of tokens, in [batch, seq, ...]."""
    return _AlongSequence.apply(x, group.name, group.size, True, group.adds_in_rank_order)


def scatter_sequence(x: Tensor, group: Group) -> Tensor:
    """Sum over the ranks, and keep this rank's run of tokens."""
    return _AlongSequence.apply(x, group.name, group.size, False, group.adds_in_rank_order)


def swap(x: Tensor, group: Group, split: int, join: int) -> Tensor:
    """Trade a split along `join` for a split along `split`."""
    return _Swap.apply(x, group.name, group.size, split, join)


def total(x: Tensor, group: Group) -> Tensor:
    """Sum a tensor that needs no gradient."""
    return ops.wait_tensor(ops.all_reduce(x, "sum", group.name))
