"""The routed experts: sort, two grouped matmuls, and a gather, with a hand-written backward.

Backward gets the input, the pre-activation, the scores and the index maps, and recomputes no
matmul. A [tokens x top-k, dim] tensor exists only in blocks of `workspace` bytes. Blocks split
what a matmul does not contract, rows or columns of dim, so nothing is accumulated across them.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.backends import Kernels, needs_triton
from titanlite.ops.experts import grouped
from titanlite.ops.experts.adapted import AdaptedMatmuls, Adapters
from titanlite.ops.experts.grouped import ExpertTiling, Sorted
from titanlite.ops.experts.grouped_matmuls import GroupedMatmuls
from titanlite.ops.experts.quantized import QuantizedMatmuls, alignment
from titanlite.ops.experts.rows import RowOps, TorchRows
from titanlite.ops.quant.formats import HIGH, Precision
from titanlite.ops.swiglu import reference_swiglu


class Matmuls(Protocol):
    """The heavy steps. Rows are token-expert pairs, sorted by expert.

    The activation and the pre-activation's gradient go only to other steps, so they take any form.
    """

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Any]:
        """Return each row's pre-activation, and its activation times its score.

        Whether the bias is in the pre-activation is a matter between this and `back`.
        """

    def down(self, rows: Any, weight: Tensor) -> Tensor:
        """Multiply each row by its expert's [width, dim] weight, and sum each token's rows."""

    def back(
        self, grad: Tensor, w2: Tensor, pre: Tensor, b13: Tensor | None
    ) -> tuple[Any, Tensor, Any]:
        """Return the gradients of the pre-activation and of each row's score, and `up`'s second result.

        The score's gradient is the product of the activation with `grad @ w2`, so it does not need
        the expert's output.
        """

    def weight_gradient(self, by_token: Tensor, by_row: Any, token_side_first: bool) -> Tensor:
        """Sum the outer products of each expert's rows with their tokens' rows."""

    def bias_gradient(self, grad_pre: Any) -> Tensor: ...


class ExpertWeights(NamedTuple):
    w13: Tensor
    """[experts, 2 x hidden, dim], with each expert's gate rows before its up rows."""
    w2: Tensor
    """[experts, dim, hidden]."""
    b13: Tensor | None = None
    b2: Tensor | None = None


class Options(NamedTuple):
    """The custom ops' keyword arguments. An op can take only plain values."""

    limit: float
    capacity: int | None
    workspace: int
    backend: str
    compiler: str
    recipe: str
    emulate: bool
    training: bool
    saves_sorted_input: bool


_OPTIONS_SCHEMA = (
    "float limit, int? capacity, int workspace, str backend, str compiler, str recipe, "
    "bool emulate, bool training, bool saves_sorted_input"
)
MOST_ROWS_PER_TOKEN = 1.5
"""Up to this, backward gets the input as sorted rows, and need not gather it a second time."""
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
    is_plain = not precision.recipe and adapters is None
    saves_sorted_input = is_plain and _is_worth_saving_sorted(
        x, ids, weights.w13, capacity, kernels
    )
    if precision.recipe and capacity is None:
        capacity = ids.numel()
    return experts_forward(
        x.contiguous(),
        ids,
        scores,
        *weights,
        list(adapters or ()),
        limit=limit,
        capacity=capacity,
        workspace=kernels.workspace_of_experts,
        backend=kernels.experts,
        compiler=kernels.experts_compiler,
        recipe=precision.recipe,
        emulate=precision.emulate,
        training=torch.is_grad_enabled(),
        saves_sorted_input=saves_sorted_input,
    )[0]


def in_one_block(kernels: Kernels) -> Kernels:
    """Blocks would cut an expert's rows at places that depend on the experts before it."""
    return dataclasses.replace(kernels, workspace=2**60, experts_may_use_more=False)


def with_spare_rows(rows: int) -> int:
    """Return a capacity at which no real row is among the last, which a CPU rounds in its own way.

    It is a multiple of 16, so that slices of that many rows start at aligned addresses.
    """
    return (rows + 31) // 16 * 16


def _is_worth_saving_sorted(
    x: Tensor, ids: Tensor, w13: Tensor, capacity: int | None, kernels: Kernels
) -> bool:
    """A token from another rank has few of its experts here, so its sorted rows are hardly more."""
    is_gathered_again = (
        torch.is_grad_enabled() and w13.requires_grad and kernels.experts != "triton"
    )
    if capacity is None or kernels.saves_memory or not is_gathered_again:
        return False
    rows = grouped.row_count(ids, len(w13), capacity)
    is_one_block = rows * x.shape[1] * x.element_size() <= kernels.workspace_of_experts
    return is_one_block and rows <= MOST_ROWS_PER_TOKEN * len(x)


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


def _tiling(order: Sorted, scores: Tensor, like: Tensor, options: Options) -> ExpertTiling:
    padded, align = options.capacity is not None, alignment(options.recipe)
    return ExpertTiling(order, scores, like, options.limit, padded, options.workspace, align)


def sort_of(backend: str) -> Callable[..., Sorted]:
    if needs_triton("experts", backend):
        from titanlite.ops.triton.sort import sort_pairs

        return sort_pairs
    return grouped.sort_pairs


def _row_ops(
    tiling: ExpertTiling, ids: Tensor, options: Options, trains_bias: bool = False
) -> RowOps:
    if needs_triton("experts", options.backend):
        from titanlite.ops.triton.rows import TritonRows

        return TritonRows(tiling, ids, trains_bias)
    return TorchRows(tiling, ids, options.compiler)


def _matmuls(
    tiling: ExpertTiling,
    row_ops: Any,
    adapters: list[Tensor],
    options: Options,
    reused: Tensor | None,
    gradients: Collection[str] = (),
) -> Matmuls:
    if options.backend == "triton":
        from titanlite.ops.triton.experts import TritonMatmuls

        assert not options.recipe and not adapters
        return TritonMatmuls(tiling)
    base = GroupedMatmuls(tiling, row_ops, reused)
    if options.recipe and options.backend == "grouped_triton" and not options.emulate:
        from titanlite.ops.triton.quantized_experts import FusedQuantizedMatmuls

        base = FusedQuantizedMatmuls(tiling, row_ops, options.recipe, gradients, bool(adapters))
    elif options.recipe:
        base = QuantizedMatmuls(tiling, row_ops, Precision(options.recipe, options.emulate))
    return AdaptedMatmuls(base, Adapters(*adapters)) if adapters else base


@torch.library.custom_op(
    "titanlite::experts_forward",
    mutates_args=(),
    schema="(Tensor x, Tensor ids, Tensor scores, Tensor w13, Tensor w2, Tensor? b13, Tensor? b2, "
    f"Tensor[] adapters, *, {_OPTIONS_SCHEMA}) "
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
    options = Options(**keywords)
    align = alignment(options.recipe)
    order = sort_of(options.backend)(ids, len(w13), options.capacity, align, options.training)
    tiling = _tiling(order, scores, x, options)
    row_ops = _row_ops(tiling, ids, options)
    matmuls = _matmuls(
        tiling, row_ops, adapters, options, x if options.saves_sorted_input else None
    )
    pre, weighted = matmuls.up(x, w13, b13)
    out = matmuls.down(weighted, w2.mT)
    if b2 is not None:
        out.addmm_(row_ops.gates(), b2)
    kept = matmuls.kept if isinstance(matmuls, GroupedMatmuls) else []
    return out, kept[0] if kept else x.new_empty(0), pre, *order


@experts_forward.register_fake
def _(x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, *_: Any, **keywords: Any) -> Any:
    options, experts = Options(**keywords), len(w13)
    align = alignment(options.recipe)
    rows = grouped.row_count(ids, experts, options.capacity, align, options.training)
    order = [ids.new_empty(size, dtype=torch.int32) for size in (rows, ids.shape, experts)]
    sorted_input = x.new_empty((rows, x.shape[1]) if options.saves_sorted_input else (0,))
    return x.new_empty(x.shape), sorted_input, x.new_empty(rows, w13.shape[1]), *order


class Saved(NamedTuple):
    """What backward gets from forward. The input is left out if no weight's gradient needs it.

    Under `saves_sorted_input` it has a row for each sorted row, and not for each token.
    """

    x: Tensor | None
    ids: Tensor
    scores: Tensor
    w13: Tensor
    w2: Tensor
    b13: Tensor | None
    b2: Tensor | None
    pre: Tensor
    pairs: Tensor
    slots: Tensor
    ends: Tensor


@torch.library.custom_op(
    "titanlite::experts_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor?[] saved, Tensor[] adapters, str[] wanted, "
    f"*, {_OPTIONS_SCHEMA}) -> Tensor[]",
)
def experts_backward(
    grad: Tensor, saved: list[Any], adapters: list[Tensor], wanted: list[str], **keywords: Any
) -> list[Tensor]:
    """Return the gradients that `wanted` names, and then the adapters'."""
    options = Options(**keywords)
    x, ids, scores, w13, w2, b13, b2, pre, pairs, slots, ends = Saved(*saved)
    tiling = _tiling(Sorted(pairs, slots, ends), scores, grad, options)
    row_ops = _row_ops(tiling, ids, options, "b13" in wanted)
    matmuls = _matmuls(tiling, row_ops, adapters, options, grad if "w2" in wanted else None, wanted)
    grad_pre, grad_row_scores, weighted = matmuls.back(grad, w2, pre, b13)
    found, of_adapters = {}, []
    if isinstance(matmuls, AdaptedMatmuls) and x is not None:
        of_adapters = list(matmuls.adapter_gradients(x, grad, grad_pre, weighted))
    if "scores" in wanted:
        through_bias = None if b2 is None else grad @ b2.T
        found["scores"] = row_ops.score_gradient(grad_row_scores, through_bias)
    if "w2" in wanted:
        found["w2"] = matmuls.weight_gradient(grad, weighted, token_side_first=True)
    del weighted
    if "b2" in wanted and b2 is not None:
        found["b2"] = row_ops.gates().T @ grad
    if "x" in wanted:
        found["x"] = matmuls.down(grad_pre, w13)
    if x is not None and options.saves_sorted_input:
        found["w13"] = F.grouped_mm(grad_pre.T, x, offs=ends)
    elif x is not None and "w13" in wanted:
        found["w13"] = matmuls.weight_gradient(x, grad_pre, token_side_first=False)
    if "b13" in wanted:
        found["b13"] = matmuls.bias_gradient(grad_pre)
    return [found[name] for name in wanted] + of_adapters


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
