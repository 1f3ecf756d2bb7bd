"""SwiGLU and its slopes on a tile of fp32 values, for use inside kernels. See `ops/swiglu.py`."""

import triton
import triton.language as tl

from titanlite.ops import swiglu

ALPHA = tl.constexpr(swiglu.ALPHA)


@triton.jit
def _factors(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr):
    """Return the three factors of SwiGLU: gate, sigmoid and up. The clamps let a NaN through."""
    if LIMIT > 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        sigmoid = tl.sigmoid(gate * ALPHA)
    else:
        sigmoid = tl.sigmoid(gate)
    return gate, sigmoid, up


@triton.jit
def activation(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr):
    g, sigmoid, u = _factors(gate, up, LIMIT)
    return g * sigmoid * u


@triton.jit
def activation_backward(grad: tl.tensor, gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr):
    """Return the activation, and the gradients of `gate` and `up`."""
    g, sigmoid, u = _factors(gate, up, LIMIT)
    back = grad * sigmoid
    if LIMIT > 0:
        grad_gate = tl.where(gate > LIMIT, 0.0, back * u * (1 + g * ALPHA * (1 - sigmoid)))
        grad_up = tl.where(tl.abs(up) > LIMIT, 0.0, back * g)
    else:
        grad_gate, grad_up = back * u * (1 + g * (1 - sigmoid)), back * g
    return g * sigmoid * u, grad_gate, grad_up
