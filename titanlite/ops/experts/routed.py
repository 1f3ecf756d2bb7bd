"""The routed experts: sort, two grouped matmuls, and a gather, with a hand-written backward.

Backward gets the input, the pre-activation, the scores and the index maps, and recomputes no
matmul. A [tokens x top-k, dim] tensor exists only in blocks of `workspace` bytes. Blocks split
what a matmul does not contract, rows or columns of dim, so nothing is accumulated across them.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.backends import Kernels
from titanlite.ops.experts import grouped
from titanlite.ops.experts.adapted import Adapters
from titanlite.ops.experts.quantized import alignment
from titanlite.ops.experts.stages import (
    ADAPTER_NAMES,
    OPTIONS_SCHEMA,
    ExpertWeights,
    Options,
    Saved,
    gradients,
    is_worth_saving_sorted,
    options_of,
    project_down,
    project_up,
)
from titanlite.ops.quant.formats import HIGH, Precision
from titanlite.ops.swiglu import reference_swiglu

_DIFFERENTIABLE = ("x", "scores", *ExpertWeights._fields)


def routed_experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    weights: ExpertWeights,
    *,
    kernels: Kernels,
    limit: float = 0.0,
    capacity: int | None = None,
    precision: Precision = HIGH,
    adapters: Adapters | None = None,
) -> Tensor:
    """Return each token's experts' outputs, weighted by `scores` and summed.

    x is [tokens, dim]. The ids and the fp32 scores are [tokens, top_k]. `limit` clamps the SwiGLU,
    and `sort_pairs` explains `capacity`.
    """
    if kernels.experts == "reference":
        assert not precision.recipe and adapters is None, "the reference would ignore them"
        return reference_experts(x, ids, scores, *weights, limit)
    if precision.recipe and capacity is None:
        capacity = ids.numel()
    options = options_of(kernels, limit, precision, torch.is_grad_enabled())
    options = options._replace(capacity=capacity)
    if options.training and weights.w13.requires_grad and adapters is None:
        is_worth_it = is_worth_saving_sorted(x, ids, len(weights.w13), options)
        options = options._replace(saves_sorted_input=is_worth_it)
    tensors = x.contiguous(), ids, scores, *weights, list(adapters or ())
    return experts_forward(*tensors, **options._asdict())[0]


def in_one_block(kernels: Kernels) -> Kernels:
    """Blocks would cut an expert's rows at places that depend on the experts before it."""
    return dataclasses.replace(kernels, workspace=2**60, experts_may_use_more=False)


def with_spare_rows(rows: int) -> int:
    """Return a capacity at which no real row is among the last, which a CPU rounds in its own way.

    It is a multiple of 16, so that slices of that many rows start at aligned addresses.
    """
    return (rows + 31) // 16 * 16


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
    """Compute the same sum by plain autograd, with every expert run on every token."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w13)):
        gate, up = F.linear(x, w13[expert], None if b13 is None else b13[expert]).chunk(2, dim=-1)
        out = F.linear(
            reference_swiglu(gate, up, limit), w2[expert], None if b2 is None else b2[expert]
        )
        total = total + out * (scores * (ids == expert)).sum(-1, keepdim=True)
    return total.to(x.dtype)


@torch.library.custom_op(
    "titanlite::experts_forward",
    mutates_args=(),
    schema="(Tensor x, Tensor ids, Tensor scores, Tensor w13, Tensor w2, Tensor? b13, Tensor? b2, "
    f"Tensor[] adapters, *, {OPTIONS_SCHEMA}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def experts_forward(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    w13: Tensor,
    w2: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    adapters: list[Tensor],
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """Return the output, and for backward the sorted input if saved, the pre-activation and the sort."""
    weights = ExpertWeights(w13, w2, b13, b2)
    up = project_up(x, ids, scores, weights, adapters, Options(**keywords))
    sorted_input = x.new_empty(0) if up.sorted_input is None else up.sorted_input
    return project_down(up, weights), sorted_input, up.pre, *up.order


@experts_forward.register_fake
def _(x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, *_: Any, **keywords: Any) -> Any:
    options, experts = Options(**keywords), len(w13)
    align = alignment(options.recipe)
    rows = grouped.row_count(ids, experts, options.capacity, align, options.training)
    order = [ids.new_empty(size, dtype=torch.int32) for size in (rows, ids.shape, experts)]
    sorted_input = x.new_empty((rows, x.shape[1]) if options.saves_sorted_input else (0,))
    return x.new_empty(x.shape), sorted_input, x.new_empty(rows, w13.shape[1]), *order


@torch.library.custom_op(
    "titanlite::experts_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor?[] saved, Tensor[] adapters, str[] wanted, "
    f"*, {OPTIONS_SCHEMA}) -> Tensor[]",
)
def experts_backward(
    grad: Tensor, saved: list[Any], adapters: list[Tensor], wanted: list[str], **keywords: Any
) -> list[Tensor]:
    """Return the gradients that `wanted` names, and then the adapters'."""
    found = dict(gradients(grad, Saved(*saved), adapters, wanted, Options(**keywords)))
    return [found[name] for name in (*wanted, *ADAPTER_NAMES[: len(adapters)])]


@experts_backward.register_fake
def _(grad: Tensor, saved: list[Any], adapters: list[Tensor], wanted: list[str], **_: Any) -> Any:
    kept = Saved(*saved)
    likes = {"x": grad, "scores": kept.scores, "w13": kept.w13, "w2": kept.w2}
    likes |= {"b13": kept.w13[..., 0], "b2": kept.w2[..., 0]}
    return [like.new_empty(like.shape) for like in (*(likes[name] for name in wanted), *adapters)]


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    x, ids, scores, w13, w2, b13, b2, adapters = inputs
    _out, sorted_input, *for_backward = output
    assert keyword_only_inputs["training"], "the weights' gradients need the sort's blank rows"
    tensors = zip(_DIFFERENTIABLE, (x, scores, w13, w2, b13, b2), strict=True)
    ctx.wanted = [name for name, t in tensors if t is not None and t.requires_grad]
    ctx.options = keyword_only_inputs
    if keyword_only_inputs["saves_sorted_input"]:
        x = sorted_input
    elif not (w13.requires_grad or adapters):
        x = None
    ctx.save_for_backward(*Saved(x, ids, scores, w13, w2, b13, b2, *for_backward), *adapters)
    ctx.mark_non_differentiable(sorted_input, *for_backward)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Any, ...]:
    tensors, count = list(ctx.saved_tensors), len(Saved._fields)
    saved, adapters = tensors[:count], tensors[count:]
    found = experts_backward(grad.contiguous(), saved, adapters, ctx.wanted, **ctx.options)
    by_name, of_adapters = dict(zip(ctx.wanted, found, strict=False)), found[len(ctx.wanted) :]
    grad_x, grad_scores, *of_weights = (by_name.get(name) for name in _DIFFERENTIABLE)
    return grad_x, None, grad_scores, *of_weights, of_adapters


experts_forward.register_autograd(_backward, setup_context=_save)
