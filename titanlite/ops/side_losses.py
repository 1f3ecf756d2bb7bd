"""Lets backward reach losses that are not a part of the model's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _WithLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *losses: Tensor) -> Tensor:
        ctx.count = len(losses)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        loss_grads = [grad.new_ones((), dtype=torch.float32)] * ctx.count
        return grad, *loss_grads


def with_losses(x: Tensor, losses: Sequence[Tensor]) -> Tensor:
    """Return `x`. A backward pass through it also minimises each of the fp32 `losses`.

    So a layer's loss need not travel to the output layer, which may be on another pipeline stage.
    """
    trained = [loss for loss in losses if loss.requires_grad]
    return _WithLosses.apply(x, *trained) if trained else x
