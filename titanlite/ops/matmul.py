"""Matmuls whose result is fp32 whatever their inputs are."""

from typing import Any

import torch
from torch import Tensor


def needs_upcast(a: Tensor) -> bool:
    """Return whether to multiply in fp32. Only a GPU multiplies 16-bit matrices into fp32."""
    return a.dtype == torch.float32 or a.device.type == "cpu"


def mm_fp32(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    if needs_upcast(a):
        return torch.mm(a.float(), b.float(), out=out)
    return torch.mm(a, b, out_dtype=torch.float32, out=out)


def add_mm_fp32(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to the fp32 `total`, with no temporary of its size."""
    if needs_upcast(a):
        total.addmm_(a.float(), b.float())
    else:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


class _LinearFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        _, needs_weight = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight)
        return mm_fp32(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        needs_x, needs_weight = ctx.needs_input_grad
        grad_x = grad @ weight if needs_x else None
        grad_weight = grad.T @ x if needs_weight else None
        return grad_x, grad_weight


def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x.float() @ weight.float().T` without keeping an fp32 copy of `x`."""
    return _LinearFp32.apply(x, weight)
