"""Adam's update of an fp32 weight from a 16-bit gradient, which PyTorch's kernel does not take."""

import math

import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops.adam import AdamStep, Moments
from titanlite.ops.triton import launch

BLOCK = 1024


@triton.jit
def adam_kernel(
    weights: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    gradient_scale: tl.tensor,
    penalty: tl.tensor,
    decay: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    step_size: tl.tensor,
    root_correction: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    weight = tl.load(weights + at, mask=inside, other=0.0)
    gradient = tl.load(gradients + at, mask=inside, other=0.0).to(tl.float32)
    gradient = gradient * gradient_scale + penalty * weight
    mean = tl.load(means + at, mask=inside, other=0.0)
    mean += mean_rate * (gradient - mean)
    square = tl.load(squares + at, mask=inside, other=0.0)
    square += square_rate * (gradient * gradient - square)
    change = step_size * tl.div_rn(mean, tl.sqrt_rn(square) * root_correction + eps)
    tl.store(weights + at, weight - (decay * weight + change), mask=inside)
    tl.store(means + at, mean, mask=inside)
    tl.store(squares + at, square, mask=inside)


def update(weight: Tensor, gradient: Tensor, moments: Moments, step: AdamStep) -> None:
    assert weight.is_contiguous() and all(each.is_contiguous() for each in moments)
    number = step.earlier_updates + 1
    factors = (
        step.gradient_scale,
        0 if step.decouples_decay else step.weight_decay,
        step.lr * step.weight_decay if step.decouples_decay else 0,
        1 - step.beta1,
        1 - step.beta2,
        step.lr / (1 - step.beta1**number),
        1 / math.sqrt(1 - step.beta2**number),
        step.eps,
    )
    arguments = weight, *moments, gradient.contiguous(), weight.numel(), *map(float, factors)
    launch.run(adam_kernel, (triton.cdiv(weight.numel(), BLOCK),), arguments, {"BLOCK": BLOCK})
