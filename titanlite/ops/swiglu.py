"""SwiGLU, plain or clamped, with a backward that needs only the two pre-activations.

With `limit` > 0 it is GPT-OSS's form: `g * sigmoid(1.702 g) * (u + 1)`, where the gate `g` is
clamped from above and `u` from both sides.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ALPHA = 1.702

# These write SiLU into a given tensor, and make its gradient in one pass.
_silu, _silu_backward = torch.ops.aten.silu, torch.ops.aten.silu_backward


def reference_swiglu(gate: Tensor, up: Tensor, limit: float = 0.0) -> Tensor:
    if not limit:
        return F.silu(gate) * up
    # Not `clamp`, whose gradient at the bound is 1 up to PyTorch 2.13 and 0 after. Ours is always 1.
    gate = torch.where(gate > limit, limit, gate)
    up = torch.where(up.abs() > limit, limit * up.detach().sign(), up)
    return gate * torch.sigmoid(ALPHA * gate) * (up + 1)


def weighted_activation(pre: Tensor, scores: Tensor, limit: float) -> Tensor:
    """SwiGLU of the two halves of `pre`, times each row's score. Not for autograd."""
    gate, up = pre.chunk(2, dim=-1)
    if not limit:
        return F.silu(gate).mul_(up).mul_(scores)
    glu = F.silu(gate.clamp(max=limit).mul_(ALPHA), inplace=True)
    return glu.addcmul_(glu, up.clamp(-limit, limit)).mul_(scores / ALPHA)


def weighted_activation_backward(
    grad: Tensor,
    pre: Tensor,
    scores: Tensor,
    limit: float,
    grad_gate: Tensor,
    grad_up: Tensor,
    weighted: Tensor,
) -> Tensor:
    """Fill the last three, of which `weighted` is recomputed, and return the scores' gradient.

    `grad` is overwritten.
    """
    gate, up = pre.chunk(2, dim=-1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        clamped = gate != pre.chunk(2, dim=-1)[0], up != pre.chunk(2, dim=-1)[1]
        gate, up = gate.mul_(ALPHA), up.add_(1)
    factor = 1 / ALPHA if limit else 1.0
    # The results serve as scratch space.
    glu = _silu.out(gate, out=grad_gate)
    torch.mul(grad, glu, out=grad_up)
    grad_scores = torch.mul(grad_up, up, out=weighted).sum(-1, dtype=scores.dtype) * factor
    grad_up.mul_(scores * factor)
    grad.mul_(torch.mul(up, scores, out=weighted))
    torch.addcmul(glu.new_zeros(()), glu, weighted, value=factor, out=weighted)
    _silu_backward.grad_input(grad, gate, grad_input=grad_gate)
    if limit:
        grad_gate.masked_fill_(clamped[0], 0)
        grad_up.masked_fill_(clamped[1], 0)
    return grad_scores


def fusable_activation_backward(
    grad: Tensor,
    pre: Tensor,
    scores: Tensor,
    limit: float,
    grad_gate: Tensor,
    grad_up: Tensor,
    weighted: Tensor,
) -> Tensor:
    """Do the same without the in-place steps, so that torch.compile makes one kernel of it.

    Given the two gradients as one tensor, Inductor would write its halves to a temporary first.
    """
    activation, pull_back = torch.func.vjp(
        functools.partial(reference_swiglu, limit=limit), *pre.float().chunk(2, -1)
    )[:2]
    for half, gradient in zip((grad_gate, grad_up), pull_back(grad * scores), strict=True):
        half.copy_(gradient)
    weighted.copy_(activation * scores)
    return (grad * activation).sum(-1)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        # Not in place. Compiled, PyTorch 2.11 drops the gradient of a result that is an intermediate.
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return _silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, without keeping `silu(gate)`."""
    return _SwiGlu.apply(gate, up)
