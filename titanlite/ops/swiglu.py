"""SwiGLU, plain or clamped, with a backward that needs only the two pre-activations.

With `limit` > 0 it is GPT-OSS's form: `g * sigmoid(1.702 g) * (u + 1)`, where the gate `g` is
clamped from above and `u` from both sides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ALPHA = 1.702

# The gradient of silu in one pass. It has no public name (2.11 to 2.13).
_silu_backward = torch.ops.aten.silu_backward


def reference_swiglu(gate: Tensor, up: Tensor, limit: float = 0.0) -> Tensor:
    if not limit:
        return F.silu(gate) * up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(ALPHA * gate) * (up.clamp(-limit, limit) + 1)


def activate(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """The forward pass in few temporaries. Not for autograd."""
    if not limit:
        return F.silu(gate).mul_(up)
    gate = gate.clamp(max=limit)
    gate.mul_(gate.mul(ALPHA).sigmoid_())
    return gate.addcmul_(gate, up.clamp(-limit, limit))


def activate_backward(grad: Tensor, gate: Tensor, up: Tensor, limit: float, out: Tensor) -> None:
    """Write the gradients of `gate` and `up` side by side into `out`."""
    grad_gate, grad_up = out.chunk(2, dim=-1)
    if not limit:
        torch.mul(grad, F.silu(gate), out=grad_up)
        _silu_backward.grad_input(grad * up, gate, grad_input=grad_gate)
        return
    clamped_gate, clamped_up = gate.clamp(max=limit), up.clamp(-limit, limit)
    scaled = clamped_gate * ALPHA
    _silu_backward.grad_input(torch.addcmul(grad, grad, clamped_up), scaled, grad_input=grad_gate)
    torch.mul(grad, clamped_gate.mul_(scaled.sigmoid_()), out=grad_up)
    grad_gate.masked_fill_(gate > limit, 0)
    grad_up.masked_fill_(clamped_up != up, 0)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return _silu_backward(grad * up, gate), grad * F.silu(gate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, without keeping `silu(gate)`."""
    return _SwiGlu.apply(gate, up)
