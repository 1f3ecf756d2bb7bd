"""Adam's update of an fp32 weight from a 16-bit gradient or moments, which PyTorch's does not take."""

import math

import torch
import triton
import triton.language as tl

from titanlite.ops.adam import AdamStep, Moments, Trained
from titanlite.ops.triton import launch
from titanlite.ops.triton.rounding import arguments_of, rounded

BLOCK = 1024


@triton.jit
def _load_moment(moments: tl.tensor, at: tl.tensor, inside: tl.tensor, first: tl.tensor):
    stored = tl.load(moments + at, mask=inside, other=0)
    if first is not None:
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored


@triton.jit(do_not_specialize=["first_of_mean", "first_of_square"])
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
    first_of_mean: tl.tensor,
    first_of_square: tl.tensor,
    run: tl.tensor,
    gap: tl.tensor,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    weight = tl.load(weights + at, mask=inside, other=0.0)
    gradient = tl.load(gradients + at, mask=inside, other=0.0).to(tl.float32)
    gradient = gradient * gradient_scale + penalty * weight
    mean = _load_moment(means, at, inside, first_of_mean)
    mean += mean_rate * (gradient - mean)
    square = _load_moment(squares, at, inside, first_of_square)
    square += square_rate * (gradient * gradient - square)
    change = step_size * tl.div_rn(mean, tl.sqrt_rn(square) * root_correction + eps)
    tl.store(weights + at, weight - (decay * weight + change), mask=inside)
    if first_of_mean is not None:
        mean = rounded(mean.to(tl.int32, bitcast=True), at, first_of_mean, run, gap)
        square = rounded(square.to(tl.int32, bitcast=True), at, first_of_square, run, gap)
    tl.store(means + at, mean, mask=inside)
    tl.store(squares + at, square, mask=inside)


def update(tensors: Trained, step: AdamStep) -> None:
    weight, gradient, moments, noises = tensors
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
    rounding: tuple[int | None, ...] = (None,) * 4
    if noises:
        moments = Moments(*(each.view(torch.int16) for each in moments))
        rounding = arguments_of(noises[0])[0], *arguments_of(noises[1])
    arguments = (
        weight,
        *moments,
        gradient.contiguous(),
        weight.numel(),
        *map(float, factors),
        *rounding,
    )
    launch.run(adam_kernel, (triton.cdiv(weight.numel(), BLOCK),), arguments, {"BLOCK": BLOCK})
