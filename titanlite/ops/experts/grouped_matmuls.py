"""The experts' matmuls on PyTorch's `grouped_mm`, which needs each block of rows gathered first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.experts.grouped import ExpertTiling, join
from titanlite.ops.experts.rows import RowOps

Multiply = Callable[[slice, slice], Tensor]
"""A function that computes the given rows and columns of a grouped product."""
EVERY = slice(None)


class GroupedMatmuls:
    """`up` and `back` also take an `extra` term for their product, which is how adapters enter."""

    def __init__(self, tiling: ExpertTiling, row_ops: RowOps, reused: Tensor | None = None) -> None:
        """`reused` goes into two matmuls in a row. If it fits one block, it is gathered once."""
        self.tiling, self.row_ops = tiling, row_ops
        self.reused = reused if len(tiling.row_blocks) == 1 else None
        self.kept: list[Tensor] = []

    def high(self, rows: Any) -> Tensor:
        """Return a result of `up` or `back` as a tensor in the compute dtype."""
        return rows

    def width(self, by_row: Any) -> int:
        return by_row.shape[1]

    def _gather(self, by_token: Tensor, rows: slice, columns: slice) -> Tensor:
        if by_token is self.reused and self.kept:
            assert columns in (EVERY, slice(0, self.tiling.dim))
            return self.kept.pop()
        gathered = self.row_ops.gather(by_token[:, columns], rows)
        if by_token is self.reused:
            self.kept.append(gathered)
        return gathered

    def multiplier(self, source: Tensor, weight: Tensor, by_token: bool) -> Multiply:
        """Return a function that computes parts of `source` times `weight` [experts, in, out].

        `source` has a row for each token if `by_token`, and otherwise one for each sorted row.
        """

        def multiply(rows: slice, columns: slice) -> Tensor:
            left = self._gather(source, rows, EVERY) if by_token else source[rows]
            right = weight[..., columns]
            return F.grouped_mm(left, right, offs=self.tiling.order.ends_within(rows))

        return multiply

    def outer_products(
        self, by_token: Tensor, by_row: Tensor, token_side_first: bool
    ) -> Callable[[slice], Tensor]:
        def multiply(columns: slice) -> Tensor:
            gathered = self._gather(by_token, self.tiling.all_rows, columns)
            left, right = (gathered, by_row) if token_side_first else (by_row, gathered)
            # The transposed view keeps the ragged dimension off stride 1, which CUDA requires.
            return F.grouped_mm(left.T, right, offs=self.tiling.order.ends)

        return multiply

    def up(
        self, x: Tensor, w13: Tensor, b13: Tensor | None, extra: Multiply | None = None
    ) -> tuple[Tensor, Any]:
        multiply = self.multiplier(x, w13.mT, by_token=True)
        pre = join(self.tiling.row_blocks, 0, lambda rows: product(multiply, extra, rows))
        return pre, self.row_ops.activate(pre, b13)

    def down(self, rows: Any, weight: Tensor) -> Tensor:
        multiply = self.multiplier(rows, weight, by_token=False)
        return self.row_ops.combine(functools.partial(multiply, self.tiling.all_rows))

    def back(
        self,
        grad: Tensor,
        w2: Tensor,
        pre: Tensor,
        b13: Tensor | None,
        extra: Multiply | None = None,
    ) -> tuple[Any, Tensor, Any]:
        multiply = self.multiplier(grad, w2, by_token=True)
        grad_pre, weighted = torch.empty_like(pre), pre.new_empty(len(pre), w2.shape[2])

        def project(rows: slice) -> Tensor:
            back = product(multiply, extra, rows)
            return self.row_ops.activate_backward(back, rows, pre, b13, grad_pre, weighted)

        return grad_pre, join(self.tiling.row_blocks, 0, project), weighted

    def weight_gradient(self, by_token: Tensor, by_row: Any, token_side_first: bool) -> Tensor:
        tiling, blocks = self.tiling, self.tiling.column_blocks
        if len(blocks) > 1:  # The parts of the gradient are then temporaries too.
            of_gradient = len(tiling.order.ends) * self.width(by_row)
            blocks = tiling.columns_of(max(len(tiling.order.pairs), of_gradient))
        multiply = self.outer_products(by_token, by_row, token_side_first)
        return join(blocks, 1 if token_side_first else 2, multiply)

    def bias_gradient(self, grad_pre: Any) -> Tensor:
        return self.row_ops.bias_gradient(grad_pre)


def product(multiply: Multiply, extra: Multiply | None, rows: slice) -> Tensor:
    out = multiply(rows, EVERY)
    return out if extra is None else out.add_(extra(rows, EVERY))
