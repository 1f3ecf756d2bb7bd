"""One update of Adam or AdamW, on plain tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from titanlite import torch_private
from titanlite.ops.rounding import Noise

VECTOR = 64
WORTH_A_LAUNCH = 1e-3
"""A narrow gradient under this share of the largest is widened, to be updated with many others."""


class Moments(NamedTuple):
    mean: Tensor
    square: Tensor


class Trained(NamedTuple):
    weight: Tensor
    gradient: Tensor
    """Its dtype may be narrower than the weight's only with the backend "triton"."""
    moments: Moments
    noises: tuple[Noise, ...] = ()
    """For moments in bf16, which only the backend "triton" takes: what rounds each."""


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
    by_pytorch, small = [], []
    least = max((each.weight.numel() for each in tensors), default=0) * WORTH_A_LAUNCH
    for each in tensors:
        if not each.noises and (backend != "triton" or each.gradient.dtype == each.weight.dtype):
            by_pytorch.append(each)  # PyTorch's kernel updates many tensors in one launch.
        elif not each.noises and each.weight.numel() < least:
            small.append(each)
        else:
            from titanlite.ops.triton.adam import update

            update(each, step)
    if small:
        widened = [torch.empty_like(each.weight) for each in small]
        torch_private.foreach_copy_(widened, [each.gradient for each in small])
        by_pytorch += [each._replace(gradient=g) for each, g in zip(small, widened, strict=True)]
    if by_pytorch:
        _pytorch_update(by_pytorch, step, implementation)


@contextlib.contextmanager
def in_whole_vectors(tensors: Sequence[Trained]) -> Iterator[list[Trained]]:
    """Yield the same elements to update, in tensors whose sizes are multiples of `VECTOR`.

    A kernel rounds a tensor's tail differently from its body, and shards end in different places.
    """
    parts: list[list[Tensor]] = []
    padded_tails: list[tuple[Tensor, Tensor]] = []
    for each in tensors:
        flat = [tensor.view(-1) for tensor in (each.weight, each.gradient, *each.moments)]
        body, rest = divmod(each.weight.numel(), VECTOR)
        if body:
            parts.append([tensor[: body * VECTOR] for tensor in flat])
        if rest:
            parts.append([F.pad(tensor[-rest:], (0, VECTOR - rest)) for tensor in flat])
            padded_tails += zip((tensor[-rest:] for tensor in flat), parts[-1], strict=True)
    yield [Trained(weight, gradient, Moments(*moments)) for weight, gradient, *moments in parts]
    for tail, padded in padded_tails:
        tail.copy_(padded[: len(tail)])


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
