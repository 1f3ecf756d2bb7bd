"""The routed experts: sort, two grouped matmuls, and a gather, with a hand-written backward.

Backward gets the input, the pre-activation, the scores and the index maps, and recomputes no
matmul. A [tokens x top-k, dim] tensor exists only in blocks of `workspace` bytes. Blocks split
what a matmul does not contract, rows or columns of dim, so nothing is accumulated across them.
"""

import itertools
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import grouped
from titanlite.ops.experts_adapted import AdaptedMatmuls, Adapters
from titanlite.ops.experts_quantized import QuantizedMatmuls, alignment
from titanlite.ops.experts_torch import TorchMatmuls
from titanlite.ops.grouped import Sorted, Work
from titanlite.ops.kernels import Kernels
from titanlite.ops.quantize import HIGH, Precision
from titanlite.ops.swiglu import reference_swiglu, weighted_activation


class Matmuls(Protocol):
    """The heavy steps. Rows are token-expert pairs, sorted by expert."""

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each row's pre-activation, and its activation times its score."""

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Multiply each row by its expert's [width, dim] weight, and sum each token's rows."""

    def back(self, grad: Tensor, w2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the pre-activation and of each row's score, and `up`'s second result.

        The score's gradient is the product of the activation with `grad @ w2`, so it does not need
        the expert's output.
        """

    def weight_gradient(self, by_token: Tensor, by_row: Tensor, token_side_first: bool) -> Tensor:
        """Sum the outer products of each expert's rows with their tokens' rows."""

    def bias_gradient(self, grad_pre: Tensor) -> Tensor: ...


def routed_experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    w13: Tensor,
    w2: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    *,
    kernels: Kernels,
    limit: float = 0.0,
    capacity: int | None = None,
    precision: Precision = HIGH,
    adapters: Adapters | None = None,
) -> Tensor:
    """Return each token's experts' outputs, weighted by `scores` and summed.

    x is [tokens, dim]; ids and the fp32 scores are [tokens, top_k]; w13 is [experts, 2 hidden, dim]
    with the gate first; w2 is [experts, dim, hidden]. `sort_pairs` explains `capacity`.
    """
    if kernels.experts == "reference":
        assert not precision.recipe and adapters is None, "the reference would ignore them"
        return reference_experts(x, ids, scores, w13, w2, b13, b2, limit)
    if precision.recipe and capacity is None:
        capacity = ids.numel()
    options = (
        limit,
        capacity,
        kernels.workspace,
        kernels.experts_compiler,
        kernels.experts,
        *precision,
    )
    last = *(adapters or [None] * 4), torch.is_grad_enabled()
    return experts_forward(x, ids, scores, w13, w2, b13, b2, *options, *last)[0]


def reference_experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    w13: Tensor,
    w2: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    limit: float = 0.0,
) -> Tensor:
    """The same sum by plain autograd, with every expert run on every token."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w13)):
        gate, up = F.linear(x, w13[expert], None if b13 is None else b13[expert]).chunk(2, dim=-1)
        out = F.linear(
            reference_swiglu(gate, up, limit), w2[expert], None if b2 is None else b2[expert]
        )
        total = total + out * (scores * (ids == expert)).sum(-1, keepdim=True)
    return total.to(x.dtype)


def _matmuls(
    work: Work, compiler: str, implementation: str, precision: Precision, *adapters: Any
) -> Matmuls:
    if implementation == "triton":
        from titanlite.ops.triton.experts import TritonMatmuls

        assert not precision.recipe and adapters[0] is None
        return TritonMatmuls(work)
    base = (
        QuantizedMatmuls(work, compiler, precision)
        if precision.recipe
        else TorchMatmuls(work, compiler)
    )
    return base if adapters[0] is None else AdaptedMatmuls(base, Adapters(*adapters))


def _gates(ids: Tensor, scores: Tensor, like: Tensor) -> Tensor:
    """The scores as a [tokens, experts] matrix: the output bias is then one small matmul."""
    return like.new_zeros(len(ids), len(like) + 1).scatter_(1, ids, scores.to(like.dtype))[:, :-1]


@torch.library.custom_op("titanlite::experts_forward", mutates_args=())
def experts_forward(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    w13: Tensor,
    w2: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    limit: float,
    capacity: int | None,
    workspace: int,
    compiler: str = "",
    implementation: str = "grouped_mm",
    recipe: str = "",
    emulate: bool = False,
    lora_a13: Tensor | None = None,
    lora_b13: Tensor | None = None,
    lora_a2: Tensor | None = None,
    lora_b2: Tensor | None = None,
    training: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, then what backward needs: the pre-activation and the sort."""
    order = grouped.sort_pairs(ids, len(w13), capacity, alignment(recipe), training)
    work = Work(order, scores, x, limit, capacity is not None, workspace, alignment(recipe))
    adapters = lora_a13, lora_b13, lora_a2, lora_b2
    matmuls = _matmuls(work, compiler, implementation, Precision(recipe, emulate), *adapters)
    pre, weighted = matmuls.up(x, w13, b13)
    out = matmuls.down(weighted, w2.mT)
    if b2 is not None:
        out.addmm_(_gates(ids, scores, b2), b2)
    return out, pre, *order


@torch.library.custom_op("titanlite::experts_backward", mutates_args=())
def experts_backward(
    grad: Tensor,
    x: Tensor | None,
    ids: Tensor,
    scores: Tensor,
    w13: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    pre: Tensor,
    pairs: Tensor,
    slots: Tensor,
    ends: Tensor,
    limit: float,
    padded: bool,
    workspace: int,
    needs: list[bool],
    compiler: str = "",
    implementation: str = "grouped_mm",
    recipe: str = "",
    emulate: bool = False,
    lora_a13: Tensor | None = None,
    lora_b13: Tensor | None = None,
    lora_a2: Tensor | None = None,
    lora_b2: Tensor | None = None,
) -> list[Tensor]:
    """Return those gradients of (x, scores, w13, w2, b13, b2) that `needs` asks for, then the adapters'."""
    need_x, need_scores, need_w13, need_w2, need_b13, need_b2 = needs
    work = Work(
        Sorted(pairs, slots, ends), scores, grad, limit, padded, workspace, alignment(recipe)
    )
    adapters = lora_a13, lora_b13, lora_a2, lora_b2
    matmuls = _matmuls(work, compiler, implementation, Precision(recipe, emulate), *adapters)
    if need_x or need_scores or need_w13 or need_b13 or lora_a13 is not None:
        grad_pre, grad_row_scores, weighted = matmuls.back(grad, w2, pre)
    else:
        weighted = weighted_activation(pre, work.scores[:, None], limit)
    found, of_adapters = {}, []
    if isinstance(matmuls, AdaptedMatmuls) and x is not None:
        of_adapters = list(matmuls.adapter_gradients(x, grad, grad_pre, weighted))
    if need_scores:
        found["scores"] = grad_row_scores.index_select(0, slots.flatten()).view_as(scores)
        if b2 is not None:
            found["scores"] += (grad @ b2.T).gather(1, ids.clamp(max=len(b2) - 1))
        if padded:
            found["scores"].masked_fill_(slots == len(pairs) - 1, 0)
    if need_w2:
        found["w2"] = matmuls.weight_gradient(grad, weighted, token_side_first=True)
    del weighted
    if need_b2 and b2 is not None:
        found["b2"] = _gates(ids, scores, b2).T @ grad
    if need_x:
        found["x"] = matmuls.down(grad_pre, w13)
    if need_w13 and x is not None:
        found["w13"] = matmuls.weight_gradient(x, grad_pre, token_side_first=False)
    if need_b13:
        found["b13"] = matmuls.bias_gradient(grad_pre)
    return [
        found[name] for name in ("x", "scores", "w13", "w2", "b13", "b2") if name in found
    ] + of_adapters


@experts_forward.register_fake
def _(x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    capacity, recipe = rest[4], "".join(rest[8:9])  # Trailing defaults are not passed.
    rows = grouped.row_count(ids, len(w13), capacity, alignment(recipe), all(rest[14:]))
    maps = [ids.new_empty(shape, dtype=torch.int32) for shape in (rows, ids.shape, len(w13))]
    return x.new_empty(x.shape), x.new_empty(rows, w13.shape[1]), *maps


@experts_backward.register_fake
def _(
    grad: Tensor, x: Any, ids: Tensor, scores: Tensor, w13: Tensor, w2: Tensor, *rest: Any
) -> Any:
    needs, adapters = rest[8], rest[13:]
    likes = itertools.compress((grad, scores, w13, w2, w13[..., 0], w2[..., 0]), needs)
    return [like.new_empty(like.shape) for like in (*likes, *adapters)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ids, scores, w13, w2, b13, b2, limit, capacity, workspace = inputs[:10]
    ctx.choices, adapters = inputs[10:14], [t for t in inputs[14:18] if t is not None]
    assert inputs[18], "the weights' gradients need the blank rows of a sort for training"
    ctx.needs = [t is not None and t.requires_grad for t in (x, scores, w13, w2, b13, b2)]
    ctx.options = limit, capacity is not None, workspace
    x = x if w13.requires_grad or adapters else None
    ctx.save_for_backward(x, ids, scores, w13, w2, b2, *output[1:], *adapters)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    arguments = *saved[:10], *ctx.options, ctx.needs, *ctx.choices, *saved[10:]
    found = iter(experts_backward(grad.contiguous(), *arguments))
    x, *others = (next(found) if need else None for need in ctx.needs)
    return x, None, *others, *[None] * 7, *(list(found) or [None] * 4), None


experts_forward.register_autograd(_backward, setup_context=_save)
