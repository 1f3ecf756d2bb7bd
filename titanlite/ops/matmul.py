"""Matmuls whose result is fp32 whatever their inputs are."""

from typing import Any

import torch
from torch import Tensor


def _upcasts(a: Tensor) -> bool:
    """A CPU has no out_dtype. A fake tensor stands for a GPU's, whatever device it names."""
    if a.dtype == torch.float32 or a.device.type != "cpu":
        return a.dtype == torch.float32
    return torch.compiler.is_compiling() or a.untyped_storage().device.type != "meta"


def mm_fp32(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    if _upcasts(a):
        return torch.mm(a.float(), b.float(), out=out)
    return torch.mm(a, b, out_dtype=torch.float32, out=out)


def add_mm_fp32(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to the fp32 `total`, with no temporary of its size."""
    if _upcasts(a):
        total.addmm_(a.float(), b.float())
    else:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


class _LinearFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return mm_fp32(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        needs_x, needs_weight = ctx.needs_input_grad
        return grad @ weight if needs_x else None, grad.T @ x if needs_weight else None


def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x.float() @ weight.float().T` without keeping an fp32 copy of `x`."""
    return _LinearFp32.apply(x, weight)
