"""The work on the experts' sorted rows that lies between their matmuls. Memory bounds all of it."""

from collections.abc import Callable
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import swiglu
from titanlite.ops.backends import needs_triton
from titanlite.ops.compiler import fused, fused_over_rows
from titanlite.ops.experts import grouped
from titanlite.ops.experts.grouped import ExpertTiling


class RowOps(Protocol):
    """Any result may hold anything in the rows past the last expert's."""

    def gather(self, by_token: Tensor, rows: slice) -> Tensor:
        """Return the token's row of `by_token` for each of these sorted rows."""

    def activate(self, pre: Tensor, bias: Tensor | None) -> Tensor:
        """Return the SwiGLU of `pre` plus the bias, times each row's score.

        This may add the bias into `pre`. `activate_backward` takes `pre` as it is left.
        """

    def activate_backward(
        self,
        grad: Tensor,
        rows: slice,
        pre: Tensor,
        bias: Tensor | None,
        grad_pre: Tensor,
        weighted: Tensor,
    ) -> Tensor:
        """Fill these rows of `grad_pre` and `weighted`, and return their scores' gradient.

        `grad` has only these rows and lacks their scores. It may be overwritten.
        """

    def combine(self, product: Callable[[slice], Tensor]) -> Tensor:
        """Sum each token's rows. `product` computes a block of their columns."""

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        """Sum each expert's rows of what `activate_backward` has filled."""

    def gates(self) -> Tensor:
        """Return the scores as [tokens, experts], which makes the output bias one small matmul."""

    def score_gradient(self, by_row: Tensor, by_expert: Tensor | None) -> Tensor:
        """Return, as [tokens, top_k], each pair's value in `by_row` plus that in `by_expert`.

        `by_expert` is [tokens, experts]. An absent pair gets zero.
        """


class TorchRows:
    """PyTorch's operators. A `compiler` fuses the activation and its backward."""

    def __init__(self, tiling: ExpertTiling, ids: Tensor, compiler: str = "") -> None:
        self.tiling, self.ids, self.compiler = tiling, ids, compiler
        self.fuse = fused_over_rows if tiling.padded else fused  # Capacities change.

    def gather(self, by_token: Tensor, rows: slice) -> Tensor:
        return by_token.index_select(0, self.tiling.tokens[rows])

    def activate(self, pre: Tensor, bias: Tensor | None) -> Tensor:
        tiling = self.tiling
        if bias is not None:
            for rows in tiling.row_blocks:
                counts = grouped.counts_of(tiling.order.ends_within(rows))
                pre[rows].add_(grouped.expand_bias(bias, counts, rows.stop - rows.start))
        activate: Callable[..., Tensor] = swiglu.weighted_activation
        if self.compiler:
            activate = self.fuse(swiglu.weighted_activation, self.compiler)
        return activate(pre, tiling.scores[:, None], tiling.limit)

    def activate_backward(
        self,
        grad: Tensor,
        rows: slice,
        pre: Tensor,
        bias: Tensor | None,
        grad_pre: Tensor,
        weighted: Tensor,
    ) -> Tensor:
        backward: Callable[..., Tensor] = swiglu.weighted_activation_backward
        if self.compiler:
            backward = self.fuse(swiglu.fusable_activation_backward, self.compiler)
        results = *grad_pre[rows].chunk(2, -1), weighted[rows]
        return backward(
            grad, pre[rows], self.tiling.scores[rows, None], self.tiling.limit, *results
        )

    def combine(self, product: Callable[[slice], Tensor]) -> Tensor:
        tiling = self.tiling

        def summed(columns: slice) -> Tensor:
            return grouped.sum_by_token(product(columns), tiling.order.slots, tiling.padded)

        return grouped.join(tiling.column_blocks, 1, summed)

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        return grouped.sum_by_expert(grad_pre, self.tiling.order.ends)

    def gates(self) -> Tensor:
        tiling, ids = self.tiling, self.ids
        scores = tiling.pair_scores.view_as(ids).to(tiling.dtype)
        return scores.new_zeros(len(ids), len(tiling.order.ends) + 1).scatter_(1, ids, scores)[
            :, :-1
        ]

    def score_gradient(self, by_row: Tensor, by_expert: Tensor | None) -> Tensor:
        pairs, slots, ends = self.tiling.order
        total = by_row.index_select(0, slots.flatten()).view_as(slots)
        if by_expert is not None:
            total += by_expert.gather(1, self.ids.clamp(max=len(ends) - 1))
        return total.masked_fill_(slots == len(pairs) - 1, 0) if self.tiling.padded else total


def sum_present(rows: Tensor, slots: Tensor, present: Tensor, backend: str) -> Tensor:
    """Add up, in a fixed order, the rows that each token's `present` slots name.

    `backend` is the experts'.
    """
    if needs_triton("experts", backend):
        from titanlite.ops.triton import rows as triton_rows

        return triton_rows.sum_present(rows, slots, present)
    return F.embedding_bag(slots, rows, mode="sum", per_sample_weights=present.to(rows.dtype))
