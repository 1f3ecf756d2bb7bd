"""The experts' matmuls on PyTorch's `grouped_mm`, which needs each block of rows gathered first."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import swiglu
from titanlite.ops.compiler import fused
from titanlite.ops.experts import grouped
from titanlite.ops.experts.grouped import ExpertTiling, join

Multiply = Callable[[slice, slice], Tensor]
"""A function that computes the given rows and columns of a grouped product."""
EVERY = slice(None)


class TorchMatmuls:
    """`up` and `back` also take an `extra` term for their product, which is how adapters enter."""

    def __init__(self, tiling: ExpertTiling, compiler: str = "") -> None:
        self.tiling, self.compiler = tiling, compiler

    def multiplier(self, source: Tensor, weight: Tensor, by_token: bool) -> Multiply:
        """Return a function that computes parts of `source` times `weight` [experts, in, out].

        `source` has a row for each token if `by_token`, and otherwise one for each sorted row.
        """

        def multiply(rows: slice, columns: slice) -> Tensor:
            left = source.index_select(0, self.tiling.tokens[rows]) if by_token else source[rows]
            right = weight[..., columns]
            return F.grouped_mm(left, right, offs=self.tiling.order.ends_within(rows))

        return multiply

    def outer_products(
        self, by_token: Tensor, by_row: Tensor, token_side_first: bool
    ) -> Callable[[slice], Tensor]:
        def multiply(columns: slice) -> Tensor:
            gathered = by_token[:, columns].index_select(0, self.tiling.tokens)
            left, right = (gathered, by_row) if token_side_first else (by_row, gathered)
            # The transposed view keeps the ragged dimension off stride 1, which CUDA requires.
            return F.grouped_mm(left.T, right, offs=self.tiling.order.ends)

        return multiply

    def up(
        self, x: Tensor, w13: Tensor, b13: Tensor | None, extra: Multiply | None = None
    ) -> tuple[Tensor, Tensor]:
        tiling, multiply = self.tiling, self.multiplier(x, w13.mT, by_token=True)

        def project(rows: slice) -> Tensor:
            pre = multiply(rows, EVERY)
            if extra is not None:
                pre += extra(rows, EVERY)
            if b13 is not None:
                pre += grouped.expand_bias(
                    b13, grouped.counts_of(tiling.order.ends_within(rows)), len(pre)
                )
            return pre

        pre = join(tiling.row_blocks, 0, project)
        activate: Callable[..., Tensor] = swiglu.weighted_activation
        if self.compiler:
            activate = fused(swiglu.weighted_activation, self.compiler)
        return pre, activate(pre, tiling.scores[:, None], tiling.limit)

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        tiling, multiply = self.tiling, self.multiplier(rows, weight, by_token=False)
        all_rows, slots = slice(0, len(rows)), tiling.order.slots

        def project(columns: slice) -> Tensor:
            return grouped.sum_by_token(multiply(all_rows, columns), slots, tiling.padded)

        return join(tiling.column_blocks, 1, project)

    def back(
        self, grad: Tensor, w2: Tensor, pre: Tensor, extra: Multiply | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tiling, multiply = self.tiling, self.multiplier(grad, w2, by_token=True)
        backward: Callable[..., Tensor] = swiglu.weighted_activation_backward
        if self.compiler:
            backward = fused(swiglu.fusable_activation_backward, self.compiler)
        grad_pre, weighted = torch.empty_like(pre), pre.new_empty(len(pre), w2.shape[2])

        def project(rows: slice) -> Tensor:
            back = multiply(rows, EVERY)
            if extra is not None:
                back += extra(rows, EVERY)
            results = *grad_pre[rows].chunk(2, -1), weighted[rows]
            return backward(back, pre[rows], tiling.scores[rows, None], tiling.limit, *results)

        return grad_pre, join(tiling.row_blocks, 0, project), weighted

    def weight_gradient(self, by_token: Tensor, by_row: Tensor, token_side_first: bool) -> Tensor:
        tiling, blocks = self.tiling, self.tiling.column_blocks
        if len(blocks) > 1:  # The parts of the gradient are then temporaries too.
            blocks = tiling.columns_of(max(len(by_row), len(tiling.order.ends) * by_row.shape[1]))
        multiply = self.outer_products(by_token, by_row, token_side_first)
        return join(blocks, 1 if token_side_first else 2, multiply)

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        return grouped.sum_by_expert(grad_pre, self.tiling.order.ends)
