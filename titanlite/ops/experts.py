"""The routed experts: sort, two grouped matmuls, and a gather, with a hand-written backward.

Backward gets the input, the pre-activation, the scores and the index maps, and recomputes no
matmul. A [tokens x top-k, dim] tensor exists only in blocks of `workspace` bytes. Blocks split
what a matmul does not contract, rows or columns of dim, so nothing is accumulated across them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import grouped
from titanlite.ops.grouped import Sorted
from titanlite.ops.kernels import Kernels, blocks
from titanlite.ops.swiglu import activate, activate_backward, reference_swiglu

COLUMN_MULTIPLE = 8  # grouped_mm wants strides and pointers at multiples of 16 bytes.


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
) -> Tensor:
    """Return each token's experts' outputs, weighted by `scores` and summed.

    x is [tokens, dim]; ids and the fp32 scores are [tokens, top_k]; w13 is [experts, 2 hidden, dim]
    with the gate first; w2 is [experts, dim, hidden]. `sort_pairs` explains `capacity`.
    """
    return experts_forward(x, ids, scores, w13, w2, b13, b2, limit, capacity, kernels.workspace)[0]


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


def _join(parts: list[slice], dim: int, compute: Callable[[slice], Tensor]) -> Tensor:
    """Concatenate `compute(part)` along `dim`, holding one part at a time."""
    piece = compute(parts[0])
    if len(parts) == 1:
        return piece
    whole = piece.new_empty([parts[-1].stop if d == dim else n for d, n in enumerate(piece.shape)])
    whole.narrow(dim, 0, parts[0].stop).copy_(piece)
    del piece
    for part in parts[1:]:
        whole.narrow(dim, part.start, part.stop - part.start).copy_(compute(part))
    return whole


def _partition(x: Tensor, rows: int, workspace: int) -> tuple[list[slice], list[slice]]:
    """The row blocks and the column blocks of a [rows, dim] tensor."""
    dim, size = x.shape[1], x.itemsize
    return blocks(rows, dim * size, workspace), blocks(dim, rows * size, workspace, COLUMN_MULTIPLE)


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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, then what backward needs: the pre-activation and the sort."""
    order = grouped.sort_pairs(ids, len(w13), capacity)
    tokens = order.pairs // ids.shape[1]
    row_blocks, column_blocks = _partition(x, len(tokens), workspace)

    def project_up(rows: slice) -> Tensor:
        ends = order.ends_within(rows)
        pre = F.grouped_mm(x.index_select(0, tokens[rows]), w13.mT, offs=ends)
        if b13 is not None:
            pre += grouped.expand_bias(b13, grouped.counts_of(ends), len(pre))
        return pre

    pre = _join(row_blocks, 0, project_up)
    gate, up = pre.chunk(2, dim=-1)
    weighted = activate(gate, up, limit).mul_(
        scores.flatten().index_select(0, order.pairs)[:, None]
    )

    def project_down(columns: slice) -> Tensor:
        rows = F.grouped_mm(weighted, w2[:, columns].mT, offs=order.ends)
        return grouped.sum_by_token(rows, order.slots, capacity is not None)

    out = _join(column_blocks, 1, project_down)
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
) -> list[Tensor]:
    """Return those gradients of (x, scores, w13, w2, b13, b2) that `needs` asks for."""
    need_x, need_scores, need_w13, need_w2, need_b13, need_b2 = needs
    order = Sorted(pairs, slots, ends)
    tokens = pairs // ids.shape[1]
    row_blocks, column_blocks = _partition(grad, len(tokens), workspace)
    row_scores = scores.flatten().index_select(0, pairs)[:, None]
    gate, up = pre.chunk(2, dim=-1)
    activation = activate(gate, up, limit)
    found = {}

    def by_columns(
        like: Tensor, dim: int, operands: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> Tensor:
        if len(column_blocks) == 1:
            return grouped.weight_gradient(*operands(column_blocks[0]), ends, None)
        whole = like.new_empty(like.shape)
        for columns in column_blocks:
            part = whole.narrow(dim, columns.start, columns.stop - columns.start)
            grouped.weight_gradient(*operands(columns), ends, part)
        return whole

    if need_x or need_scores or need_w13 or need_b13:
        grad_pre = torch.empty_like(pre)
        grad_row_scores = scores.new_empty(len(tokens))
        for rows in row_blocks:
            # The gradient of the activation before the score weights it. Its product with the
            # activation is the score's gradient, so the expert's output is never needed.
            back = F.grouped_mm(
                grad.index_select(0, tokens[rows]), w2, offs=order.ends_within(rows)
            )
            if need_scores:
                torch.sum(
                    back * activation[rows], -1, dtype=scores.dtype, out=grad_row_scores[rows]
                )
            activate_backward(
                back.mul_(row_scores[rows]), gate[rows], up[rows], limit, grad_pre[rows]
            )
        del back
    if need_scores:
        found["scores"] = grad_row_scores.index_select(0, slots.flatten()).view_as(scores)
        if b2 is not None:
            found["scores"] += (grad @ b2.T).gather(1, ids.clamp(max=len(b2) - 1))
        if padded:
            found["scores"].masked_fill_(slots == len(tokens) - 1, 0)
    if need_w2:
        activation.mul_(row_scores)
        found["w2"] = by_columns(w2, 1, lambda c: (grad[:, c].index_select(0, tokens), activation))
    activation = activation.new_empty(0)
    if need_b2 and b2 is not None:
        found["b2"] = _gates(ids, scores, b2).T @ grad
    if need_w13 and x is not None:
        found["w13"] = by_columns(w13, 2, lambda c: (grad_pre, x[:, c].index_select(0, tokens)))
    if need_b13:
        found["b13"] = grouped.sum_by_expert(grad_pre, ends)
    if need_x:
        found["x"] = _join(
            column_blocks,
            1,
            lambda c: grouped.sum_by_token(
                F.grouped_mm(grad_pre, w13[..., c], offs=ends), slots, padded
            ),
        )
    return [found[name] for name in ("x", "scores", "w13", "w2", "b13", "b2") if name in found]


@experts_forward.register_fake
def _(x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows = grouped.row_count(ids, capacity=rest[4])
    maps = [ids.new_empty(shape, dtype=torch.int32) for shape in (rows, ids.shape, len(w13))]
    return x.new_empty(x.shape), x.new_empty(rows, w13.shape[1]), *maps


@experts_backward.register_fake
def _(
    grad: Tensor, x: Any, ids: Tensor, scores: Tensor, w13: Tensor, w2: Tensor, *rest: Any
) -> Any:
    likes = (grad, scores, w13, w2, w13[..., 0], w2[..., 0])
    return [like.new_empty(like.shape) for like, need in zip(likes, rest[-1], strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ids, scores, w13, w2, b13, b2, limit, capacity, workspace = inputs
    ctx.needs = [t is not None and t.requires_grad for t in (x, scores, w13, w2, b13, b2)]
    ctx.options = limit, capacity is not None, workspace
    ctx.save_for_backward(x if w13.requires_grad else None, ids, scores, w13, w2, b2, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    found = iter(experts_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.options, ctx.needs))
    x, *others = (next(found) if need else None for need in ctx.needs)
    return x, None, *others, None, None, None


experts_forward.register_autograd(_backward, setup_context=_save)
