"""The rotation of rotary position embeddings, done in fp32."""

from typing import Any

import torch
from torch import Tensor


def _turn(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    first, second = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)
    return [first.to(a.dtype), second.to(a.dtype)]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        return torch.cat(_turn(a, b, cos, sin), dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        a, b = grad.chunk(2, dim=-1)
        halves = _turn(a, b, cos, -sin)
        grad = torch.stack(halves, dim=-1).flatten(-2) if ctx.interleaved else torch.cat(halves, -1)
        return grad, None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the pairs (i, i + half) of the last dimension, or (2i, 2i + 1) if `interleaved`.

    Either way the result has its pairs half a head apart. Queries and keys are reordered alike,
    so their products do not notice.
    """
    return _Rotate.apply(x, cos, sin, interleaved)
