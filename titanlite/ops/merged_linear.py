"""Several linear layers on one input as one matmul, for weights that lie side by side in memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def merged_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> tuple[Tensor, ...]:
    """Return each layer's result. Either all layers have a bias, or `biases` is empty."""
    out = merged_forward(x.flatten(0, -2), weights, torch.cat(biases) if biases else None)
    return out.unflatten(0, x.shape[:-1]).split([len(weight) for weight in weights], -1)


def joined(weights: Sequence[Tensor]) -> Tensor:
    """Return the weights' rows as one matrix, which is a copy only if something has moved them."""
    first = weights[0]
    are_adjacent = first.is_contiguous() and all(
        b.is_contiguous()
        and b.untyped_storage() is a.untyped_storage()
        and b.storage_offset() == a.storage_offset() + a.numel()
        for a, b in itertools.pairwise(weights)
    )
    if not are_adjacent:
        return torch.cat(list(weights))
    return first.as_strided((sum(map(len, weights)), first.shape[1]), (first.shape[1], 1))


# These are custom ops because torch.compile cannot know where its inputs lie.
@torch.library.custom_op("titanlite::merged_forward", mutates_args=())
def merged_forward(x: Tensor, weights: list[Tensor], bias: Tensor | None) -> Tensor:
    return F.linear(x, joined(weights), bias)


@torch.library.custom_op("titanlite::merged_input_gradient", mutates_args=())
def merged_input_gradient(grad: Tensor, weights: list[Tensor]) -> Tensor:
    return grad @ joined(weights)


@merged_forward.register_fake
def _(x: Tensor, weights: list[Tensor], bias: Tensor | None) -> Tensor:
    return x.new_empty(len(x), sum(map(len, weights)))


@merged_input_gradient.register_fake
def _(grad: Tensor, weights: list[Tensor]) -> Tensor:
    return grad.new_empty(len(grad), weights[0].shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, bias = inputs
    ctx.needs_x, ctx.needs_bias = x.requires_grad, bias is not None and bias.requires_grad
    ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *weights = ctx.saved_tensors
    grad_x = merged_input_gradient(grad, weights) if ctx.needs_x else None
    grad_weights: list[Tensor | None] = [None] * len(weights)
    if x is not None:
        grad_weights = list((grad.T @ x).split([len(weight) for weight in weights]))
    return grad_x, grad_weights, grad.sum(0) if ctx.needs_bias else None


merged_forward.register_autograd(_backward, setup_context=_save)
