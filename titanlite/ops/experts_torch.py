"""The experts' matmuls on PyTorch's `grouped_mm`, which needs each block of rows gathered first."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import grouped, swiglu
from titanlite.ops.compiler import fused
from titanlite.ops.grouped import Work, join


class TorchMatmuls:
    def __init__(self, work: Work, compiler: str) -> None:
        self.work, self.compiler = work, compiler

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Tensor]:
        work = self.work

        def project(rows: slice) -> Tensor:
            ends = work.order.ends_within(rows)
            pre = F.grouped_mm(x.index_select(0, work.tokens[rows]), w13.mT, offs=ends)
            if b13 is not None:
                pre += grouped.expand_bias(b13, grouped.counts_of(ends), len(pre))
            return pre

        pre = join(work.row_blocks, 0, project)
        activate = (
            fused(swiglu.weighted_activation, self.compiler)
            if self.compiler
            else swiglu.weighted_activation
        )
        return pre, activate(pre, work.scores[:, None], work.limit)

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        order = self.work.order

        def project(columns: slice) -> Tensor:
            products = F.grouped_mm(rows, weight[..., columns], offs=order.ends)
            return grouped.sum_by_token(products, order.slots, self.work.padded)

        return join(self.work.column_blocks, 1, project)

    def back(self, grad: Tensor, w2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        work = self.work
        backward: Callable[..., Tensor] = swiglu.weighted_activation_backward
        if self.compiler:
            backward = fused(swiglu.fusable_activation_backward, self.compiler)
        grad_pre, weighted = torch.empty_like(pre), pre.new_empty(len(pre), w2.shape[2])

        def project(rows: slice) -> Tensor:
            ends = work.order.ends_within(rows)
            back = F.grouped_mm(grad.index_select(0, work.tokens[rows]), w2, offs=ends)
            return backward(
                back, pre[rows], work.scores[rows, None], work.limit, grad_pre[rows], weighted[rows]
            )

        return grad_pre, join(work.row_blocks, 0, project), weighted

    def weight_gradient(self, by_token: Tensor, by_row: Tensor, token_side_first: bool) -> Tensor:
        work = self.work

        def block(columns: slice, out: Tensor | None) -> Tensor:
            gathered = by_token[:, columns].index_select(0, work.tokens)
            left, right = (gathered, by_row) if token_side_first else (by_row, gathered)
            return grouped.weight_gradient(left, right, work.order.ends, out)

        if len(work.column_blocks) == 1:
            return block(work.column_blocks[0], None)
        sizes = [by_token.shape[1], by_row.shape[1]]
        whole = by_row.new_empty(
            len(work.order.ends), *(sizes if token_side_first else sizes[::-1])
        )
        for columns in work.column_blocks:
            block(columns, whole[:, columns] if token_side_first else whole[..., columns])
        return whole

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        return grouped.sum_by_expert(grad_pre, self.work.order.ends)
