"""The rotation of rotary position embeddings, done in fp32."""

from typing import Any

import torch
from torch import Tensor


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)


def _rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved_in: bool, interleaved_out: bool
) -> Tensor:
    if torch.compiler.is_compiling():
        return _fusable_rotate(x, cos, sin, interleaved_in, interleaved_out)
    a, b = _pairs(x, interleaved_in)
    out = x.new_empty(x.shape)
    first, second = _pairs(out, interleaved_out)
    torch.addcmul(a * cos, b, sin, value=-1, out=first)
    torch.addcmul(b * cos, a, sin, out=second)
    return out


def _fusable_rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved_in: bool, interleaved_out: bool
) -> Tensor:
    """With no halves to join, the compiler can write the result straight into a larger tensor."""
    pairs = x.unflatten(-1, (-1, 2)).mT if interleaved_in else x.unflatten(-1, (2, -1))
    signs = 2 * torch.arange(2, device=x.device)[:, None] - 1
    out = pairs * cos[..., None, :] + pairs.flip(-2) * (sin[..., None, :] * signs)
    return (out.mT if interleaved_out else out).to(x.dtype).flatten(-2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(x, cos, sin, interleaved_in=interleaved, interleaved_out=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        grad_x = _rotate(grad, cos, -sin, interleaved_in=False, interleaved_out=ctx.interleaved)
        return grad_x, None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the pairs (i, i + half) of the last dimension, or (2i, 2i + 1) if `interleaved`.

    Either way the result has its pairs half a head apart. Queries and keys are reordered alike,
    so their dot products do not change.
    """
    return _Rotate.apply(x, cos, sin, interleaved)
