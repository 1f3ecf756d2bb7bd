"""RMS norm that keeps only its input and one number a row, on any device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (norm.square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        scaled = grad * scale
        product = (scaled * x).flatten(0, -2)
        along_x = (product @ weight.float()).view_as(scale) * scale.square() / x.shape[-1]
        grad_x = torch.addcmul(scaled * weight, x, -along_x)
        return grad_x.to(x.dtype), product.sum(0).to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cuda or torch.compiler.is_compiling():
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    # Elsewhere PyTorch's norm would also keep its fp32 intermediates for backward.
    return _RmsNorm.apply(x, weight, eps)


def zero_centered_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale by `1 + weight`. That sum is fp32, because bf16 would round a small weight away."""
    gain = 1 + weight.float()
    if torch.compiler.is_compiling():
        return F.rms_norm(x.float(), x.shape[-1:], gain, eps).to(x.dtype)
    return _RmsNorm.apply(x, gain, eps)


def l2_norm(x: Tensor, length: float, eps: float) -> Tensor:
    """Scale the last dimension to that length. `eps` is added to its sum of squares."""
    width = x.shape[-1]
    return rms_norm(x, x.new_full((width,), length / width**0.5), eps / width)
