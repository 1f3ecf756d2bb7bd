"""The routed experts' passes in stages, so that expert parallelism can send tokens between them."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.backends import Kernels, needs_triton
from titanlite.ops.experts import grouped
from titanlite.ops.experts.adapted import AdaptedMatmuls, Adapters
from titanlite.ops.experts.grouped import ExpertTiling, Sorted
from titanlite.ops.experts.grouped_matmuls import GroupedMatmuls
from titanlite.ops.experts.quantized import QuantizedMatmuls, alignment
from titanlite.ops.experts.rows import RowOps, TorchRows
from titanlite.ops.quant.formats import Precision

ADAPTER_NAMES = tuple(f"adapter {name}" for name in Adapters._fields)
BEFORE_INPUT = ("scores", "w2", "b2")
"""The gradients that come before the input's."""
MOST_ROWS_PER_TOKEN = 1.5
"""Up to this, backward gets the input as sorted rows, and need not gather it a second time."""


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


OPTIONS_SCHEMA = (
    "float limit, int? capacity, int workspace, str backend, str compiler, str recipe, "
    "bool emulate, bool training, bool saves_sorted_input"
)


def options_of(kernels: Kernels, limit: float, precision: Precision, training: bool) -> Options:
    return Options(
        limit=limit,
        capacity=None,
        workspace=kernels.workspace_of_experts,
        backend=kernels.experts,
        compiler=kernels.experts_compiler,
        recipe=precision.recipe,
        emulate=precision.emulate,
        training=training,
        saves_sorted_input=False,
    )


def is_worth_saving_sorted(x: Tensor, ids: Tensor, experts: int, options: Options) -> bool:
    """A token from another rank has few of its experts here, so its sorted rows are hardly more."""
    if options.capacity is None or options.recipe or options.backend == "triton":
        return False
    rows = grouped.row_count(ids, experts, options.capacity)
    is_one_block = rows * x.shape[1] * x.element_size() <= options.workspace
    return is_one_block and rows <= MOST_ROWS_PER_TOKEN * len(x)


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


class Projected(NamedTuple):
    """A forward pass between its two matmuls."""

    order: Sorted
    pre: Tensor
    weighted: Any
    sorted_input: Tensor | None
    matmuls: Matmuls
    row_ops: RowOps


def project_up(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    weights: ExpertWeights,
    adapters: list[Tensor],
    options: Options,
) -> Projected:
    align, experts = alignment(options.recipe), len(weights.w13)
    order = sort_of(options.backend)(ids, experts, options.capacity, align, options.training)
    tiling = _tiling(order, scores, x, options)
    row_ops = _row_ops(tiling, ids, options)
    reused = x if options.saves_sorted_input else None
    matmuls = _matmuls(tiling, row_ops, adapters, options, reused)
    pre, weighted = matmuls.up(x, weights.w13, weights.b13)
    kept = matmuls.kept if isinstance(matmuls, GroupedMatmuls) else []
    return Projected(order, pre, weighted, kept[0] if kept else None, matmuls, row_ops)


def project_down(up: Projected, weights: ExpertWeights) -> Tensor:
    out = up.matmuls.down(up.weighted, weights.w2.mT)
    if weights.b2 is not None:
        out.addmm_(up.row_ops.gates(), weights.b2)
    return out


def gradients(
    grad: Tensor, saved: Saved, adapters: list[Tensor], wanted: Collection[str], options: Options
) -> Iterator[tuple[str, Tensor]]:
    """Yield those that `wanted` names, and the adapters'. Each is computed when it is asked for.

    The scores' comes before the input's. After that comes w13's, under which both can travel.
    """
    x, ids, scores, w13, w2, b13, b2, pre, pairs, slots, ends = saved
    tiling = _tiling(Sorted(pairs, slots, ends), scores, grad, options)
    row_ops = _row_ops(tiling, ids, options, "b13" in wanted)
    matmuls = _matmuls(tiling, row_ops, adapters, options, grad if "w2" in wanted else None, wanted)
    grad_pre, grad_row_scores, weighted = matmuls.back(grad, w2, pre, b13)
    del saved, pre
    if "scores" in wanted:
        through_bias = None if b2 is None else grad @ b2.T
        yield "scores", row_ops.score_gradient(grad_row_scores, through_bias)
    if "w2" in wanted:
        yield "w2", matmuls.weight_gradient(grad, weighted, token_side_first=True)
    if not adapters:
        weighted = None
    if "b2" in wanted and b2 is not None:
        yield "b2", row_ops.gates().T @ grad
    if "x" in wanted:
        yield "x", matmuls.down(grad_pre, w13)
    if isinstance(matmuls, AdaptedMatmuls) and x is not None:
        of_adapters = matmuls.adapter_gradients(x, grad, grad_pre, weighted)
        yield from zip(ADAPTER_NAMES, of_adapters, strict=True)
    if x is not None and options.saves_sorted_input:
        yield "w13", F.grouped_mm(grad_pre.T, x, offs=ends)
    elif x is not None and "w13" in wanted:
        yield "w13", matmuls.weight_gradient(x, grad_pre, token_side_first=False)
    if "b13" in wanted:
        yield "b13", matmuls.bias_gradient(grad_pre)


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
