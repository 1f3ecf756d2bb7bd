"""The experts' matmuls on PyTorch's `grouped_mm`, which needs each block of rows gathered first."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import grouped, swiglu
from titanlite.ops.compiler import fused
from titanlite.ops.grouped import Work, join

Multiply = Callable[[slice, slice], Tensor]
"""Gives some rows and columns of a grouped product."""
EVERY = slice(None)


class TorchMatmuls:
    """`up` and `back` also take an `extra` term for their product, which is how adapters enter."""

    def __init__(self, work: Work, compiler: str = "") -> None:
        self.work, self.compiler = work, compiler

    def multiplier(self, source: Tensor, weight: Tensor, by_token: bool) -> Multiply:
        """For the sorted rows, or their tokens' rows of `source`, times weight [experts, in, out]."""

        def multiply(rows: slice, columns: slice) -> Tensor:
            left = source.index_select(0, self.work.tokens[rows]) if by_token else source[rows]
            return F.grouped_mm(left, weight[..., columns], offs=self.work.order.ends_within(rows))

        return multiply

    def outer_products(
        self, by_token: Tensor, by_row: Tensor, token_side_first: bool
    ) -> Callable[[slice], Tensor]:
        def multiply(columns: slice) -> Tensor:
            gathered = by_token[:, columns].index_select(0, self.work.tokens)
            left, right = (gathered, by_row) if token_side_first else (by_row, gathered)
            # The transposed view keeps the ragged dimension off stride 1, which CUDA requires.
            return F.grouped_mm(left.T, right, offs=self.work.order.ends)

        return multiply

    def up(
        self, x: Tensor, w13: Tensor, b13: Tensor | None, extra: Multiply | None = None
    ) -> tuple[Tensor, Tensor]:
        work, multiply = self.work, self.multiplier(x, w13.mT, by_token=True)

        def project(rows: slice) -> Tensor:
            pre = multiply(rows, EVERY)
            if extra is not None:
                pre += extra(rows, EVERY)
            if b13 is not None:
                pre += grouped.expand_bias(
                    b13, grouped.counts_of(work.order.ends_within(rows)), len(pre)
                )
            return pre

        pre = join(work.row_blocks, 0, project)
        activate = (
            fused(swiglu.weighted_activation, self.compiler)
            if self.compiler
            else swiglu.weighted_activation
        )
        return pre, activate(pre, work.scores[:, None], work.limit)

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        work, multiply = self.work, self.multiplier(rows, weight, by_token=False)
        return join(
            work.column_blocks,
            1,
            lambda columns: grouped.sum_by_token(
                multiply(slice(0, len(rows)), columns), work.order.slots, work.padded
            ),
        )

    def back(
        self, grad: Tensor, w2: Tensor, pre: Tensor, extra: Multiply | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        work, multiply = self.work, self.multiplier(grad, w2, by_token=True)
        backward: Callable[..., Tensor] = swiglu.weighted_activation_backward
        if self.compiler:
            backward = fused(swiglu.fusable_activation_backward, self.compiler)
        grad_pre, weighted = torch.empty_like(pre), pre.new_empty(len(pre), w2.shape[2])

        def project(rows: slice) -> Tensor:
            back = multiply(rows, EVERY)
            if extra is not None:
                back += extra(rows, EVERY)
            results = *grad_pre[rows].chunk(2, -1), weighted[rows]
            return backward(back, pre[rows], work.scores[rows, None], work.limit, *results)

        return grad_pre, join(work.row_blocks, 0, project), weighted

    def weight_gradient(self, by_token: Tensor, by_row: Tensor, token_side_first: bool) -> Tensor:
        work, blocks = self.work, self.work.column_blocks
        if len(blocks) > 1:  # The parts of the gradient are then temporaries too.
            blocks = work.columns_of(max(len(by_row), len(work.order.ends) * by_row.shape[1]))
        multiply = self.outer_products(by_token, by_row, token_side_first)
        return join(blocks, 1 if token_side_first else 2, multiply)

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        return grouped.sum_by_expert(grad_pre, self.work.order.ends)
