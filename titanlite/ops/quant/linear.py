"""A linear layer in 8 bits, which quantises only what a wanted gradient needs.

A frozen weight means no saved input, no columnwise copy of the output's gradient and no matmul for
it. An input that needs no gradient means no rowwise copy and no transposed weight.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.quant.formats import (
    E4M3,
    E5M2,
    Precision,
    Quantized,
    as_e8m0,
    fp8_scale,
    quantize,
    scale_tiles,
    to_fp8,
)


def quantized_linear(x: Tensor, weight: Tensor, precision: Precision) -> Tensor:
    return _Linear.apply(x.flatten(0, -2), weight, *precision).unflatten(0, x.shape[:-1])


def product(
    a: Tensor, b: Tensor, precision: Precision, a_is_gradient: bool, one_scale_for_b: bool = False
) -> Tensor:
    """Return `a @ b.T`, with both quantised along their last dimension."""
    recipe, columns = precision.recipe, len(b)
    if (pad := -a.shape[1] % precision.multiple) or columns % 16:
        a, b = F.pad(a, (0, pad)), F.pad(b, (0, pad, 0, -columns % 16))
    # With one scale for a whole gradient, range matters more than precision.
    left = quantize(a, recipe, E5M2 if a_is_gradient and recipe == "tensorwise" else E4M3)
    right = _one_scale(b) if one_scale_for_b else quantize(b, recipe)
    if precision.emulate:
        return (left.dequantize() @ right.dequantize().T).to(a.dtype)[:, :columns]
    if recipe == "mxfp8":
        scales = [as_e8m0(scale_tiles(each.scale).flatten()) for each in (left, right)]
    elif recipe == "tensorwise":
        scales = [left.scale.reciprocal(), right.scale.reciprocal()]
    else:
        scales = [left.scale.reciprocal().view(-1, 1), right.scale.reciprocal().view(1, -1)]
    out = torch_private.scaled_mm(left.data, right.data.T, *scales, out_dtype=a.dtype)
    return out[:, :columns]


def _one_scale(b: Tensor) -> Quantized:
    """Quantise with one scale, repeated for each row, to pair with a rowwise operand."""
    return to_fp8(b, fp8_scale(b.abs().amax(), E4M3, power_of_two=True).expand(len(b), 1))


def gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, precision: Precision
) -> tuple[Tensor | None, Tensor | None]:
    """Return the input's gradient if `weight` is given, and the weight's if `x` is."""
    high_precision = precision.recipe == "rowwise_with_gw_hp"
    grad_x = None
    if weight is not None:
        grad_x = product(
            grad, weight.T, precision, a_is_gradient=True, one_scale_for_b=high_precision
        )
    if x is None:
        return grad_x, None
    if high_precision:
        return grad_x, grad.T @ x
    return grad_x, product(grad.T, x.T, precision, a_is_gradient=True)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: str, emulate: bool) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.recipe, ctx.emulate = recipe, emulate
        return product(x, weight, Precision(recipe, emulate), a_is_gradient=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *gradients(grad, x, weight, Precision(ctx.recipe, ctx.emulate)), None, None
