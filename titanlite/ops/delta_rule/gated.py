"""The gated delta rule. Each value head has a matrix S, and at each token:

    S = exp(g) S;    S += k (beta (v - S^T k))^T;    out = S^T q

q and k are [batch, seq, key heads, width], and v is [batch, seq, value heads, width]. Neighbouring
value heads share a key head. g and beta are [batch, seq, value heads], in fp32.
"""

from typing import Any

import torch
from torch import Tensor

from titanlite.ops.delta_rule import chunked, fla

FORGET = -128.0
"""A g whose exponential is exactly 0 in fp32. It starts a document, in any kernel and any shape."""


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, backend: str) -> Tensor:
    """Each row starts from an empty state. Backward keeps no state, and makes them again."""
    return delta_rule_forward(*(each.contiguous() for each in (q, k, v, g, beta)), backend)[0]


def continue_from(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Tensor:
    """For generation: start from `state`, and leave the last state in it."""
    run = token_by_token if q.shape[1] == 1 else chunked.forward
    out, last = run(q, k, v, g, beta, state)
    state.copy_(last)
    return out


def token_by_token(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rule as it is written above, under plain autograd. Return the result and the last state."""
    q, k = (t.float().repeat_interleave(v.shape[2] // t.shape[2], 2)[..., None] for t in (q, k))
    state = q.new_zeros(()) if state is None else state
    outs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        correction = beta[:, t, :, None] * (v[:, t] - (state * k[:, t]).sum(-2))
        state = state + k[:, t] * correction[..., None, :]
        outs.append((state * q[:, t]).sum(-2))
    return torch.stack(outs, 1).to(v.dtype), state


def forward_flops(heads: int, key_width: int, value_width: int) -> int:
    """Count one token's three products with S."""
    return 6 * heads * key_width * value_width


@torch.library.custom_op("titanlite::delta_rule_forward", mutates_args=())
def delta_rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, implementation: str
) -> list[Tensor]:
    """Return the result, and then whatever else that implementation keeps for backward."""
    if implementation == "fla":
        return fla.forward(q, k, v, g, beta)
    return [chunked.forward(q, k, v, g, beta)[0]]


@torch.library.custom_op("titanlite::delta_rule_backward", mutates_args=())
def delta_rule_backward(
    grad: Tensor, inputs: list[Tensor], kept: list[Tensor], implementation: str
) -> list[Tensor]:
    q, k, v, g, beta = inputs
    if implementation == "fla":
        return fla.backward(grad.contiguous(), q, k, v, beta, *kept)
    return chunked.backward(grad, q, k, v, g, beta)


@delta_rule_forward.register_fake
def forward_outputs(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, implementation: str
) -> list[Tensor]:
    if implementation == "fla":
        return [v.new_empty(v.shape), g.new_empty(g.shape), k.new_empty(*g.shape, fla.CHUNK)]
    return [v.new_empty(v.shape)]


@delta_rule_backward.register_fake
def _(grad: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.implementation = inputs
    _, *kept = output
    ctx.save_for_backward(*tensors, *kept)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    q, k, v, g, beta, *kept = ctx.saved_tensors
    return *delta_rule_backward(grads[0], [q, k, v, g, beta], kept, ctx.implementation), None


delta_rule_forward.register_autograd(_backward, setup_context=_save)
