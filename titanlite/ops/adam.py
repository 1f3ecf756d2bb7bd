"""One update of Adam or AdamW, on plain tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from titanlite import torch_private


class Moments(NamedTuple):
    mean: Tensor
    square: Tensor


class Trained(NamedTuple):
    weight: Tensor
    gradient: Tensor
    """Its dtype may be narrower than the weight's only with the backend "triton"."""
    moments: Moments


class AdamStep(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decouples_decay: bool
    earlier_updates: int
    gradient_scale: float


def adam_update(
    tensors: Sequence[Trained], step: AdamStep, implementation: str, backend: str
) -> None:
    """Change the weights and moments in place. The gradients may be overwritten."""
    by_pytorch = []
    for each in tensors:
        if backend == "triton" and each.gradient.dtype != each.weight.dtype:
            from titanlite.ops.triton.adam import update

            update(*each, step)
        else:  # PyTorch's kernel updates many tensors in one launch.
            by_pytorch.append(each)
    if by_pytorch:
        _pytorch_update(by_pytorch, step, implementation)


def _pytorch_update(tensors: Sequence[Trained], step: AdamStep, implementation: str) -> None:
    fused, gradients = implementation == "fused", [each.gradient for each in tensors]
    device = gradients[0].device if fused else "cpu"
    divisor = None
    if step.gradient_scale != 1 and fused:  # Clipping then needs no pass of its own.
        inverse = 1 / step.gradient_scale if step.gradient_scale else torch.inf
        divisor = torch.full((), inverse, dtype=torch.float32, device=device)
    elif step.gradient_scale != 1:
        torch_private.foreach_mul_(gradients, step.gradient_scale)
    counts = torch.full((len(tensors),), step.earlier_updates, dtype=torch.float32, device=device)
    adam(
        [each.weight for each in tensors],
        gradients,
        [each.moments.mean for each in tensors],
        [each.moments.square for each in tensors],
        [],
        list(counts),
        fused=fused,
        grad_scale=divisor,
        foreach=implementation == "foreach",
        decoupled_weight_decay=step.decouples_decay,
        lr=step.lr,
        beta1=step.beta1,
        beta2=step.beta2,
        eps=step.eps,
        weight_decay=step.weight_decay,
        amsgrad=False,
        maximize=False,
    )
