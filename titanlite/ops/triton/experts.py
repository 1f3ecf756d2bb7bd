"""The experts' matmuls on our kernels. No gathered copy of the input or its gradient ever exists."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from titanlite.ops.experts.grouped import ExpertTiling
from titanlite.ops.triton import launch, matmul
from titanlite.ops.triton.rows import combine, sum_by_expert


class TritonMatmuls:
    def __init__(self, tiling: ExpertTiling) -> None:
        self.tiling = tiling
        self.ends, self.rows = tiling.order.ends, len(tiling.order.pairs)

    def _by_rows(self, kernel: Any, arguments: tuple[Any, ...], n: int, **constants: Any) -> None:
        experts = len(self.ends)
        grid = (cdiv(self.rows, constants["BM"]) + experts) * cdiv(n, constants["BN"])
        lanes = launch.lanes(experts)
        launch.run(kernel, (grid,), (*arguments, experts), {"LANES": lanes, **constants})

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Tensor]:
        tiling, hidden, dim = self.tiling, w13.shape[1] // 2, x.shape[1]
        if dim % 8 or hidden % 8:
            raise ValueError(f"the widths {dim} and {hidden} must be multiples of 8")
        pre, weighted = x.new_empty(self.rows, 2 * hidden), x.new_empty(self.rows, hidden)
        bias = None if b13 is None else b13.contiguous()
        arguments = (
            x.contiguous(),
            tiling.tokens,
            w13.contiguous(),
            bias,
            tiling.scores,
            self.ends,
            pre,
            weighted,
        )
        constants = {"N": hidden, "K": dim, "LIMIT": tiling.limit}
        tiles = launch.tile("up", hidden, dim, x)
        self._by_rows(matmul.up_kernel, arguments, hidden, **constants, **tiles)
        return pre, weighted

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        _, k, dim = weight.shape
        strides = dict(zip(("EXPERT_STRIDE", "K_STRIDE", "N_STRIDE"), weight.stride(), strict=True))
        tiles = launch.tile("down", dim, k, rows)

        def multiply(columns: slice) -> Tensor:
            n = columns.stop - columns.start
            products = rows.new_empty(self.rows, n)
            arguments = rows, weight[..., columns], self.ends, products, n // 8
            self._by_rows(matmul.down_kernel, arguments, n, K=k, **strides, **tiles)
            return products

        return combine(self.tiling, multiply)

    def back(
        self, grad: Tensor, w2: Tensor, pre: Tensor, b13: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tiling = self.tiling
        _, dim, hidden = w2.shape
        tiles = launch.tile("back", hidden, dim, grad)
        grad_pre, weighted = torch.empty_like(pre), pre.new_empty(self.rows, hidden)
        parts = tiling.scores.new_empty(self.rows, cdiv(hidden, tiles["BN"]))
        arguments = (
            grad,
            tiling.tokens,
            w2.contiguous(),
            pre,
            tiling.scores,
            self.ends,
            grad_pre,
            weighted,
            parts,
        )
        constants = {"N": hidden, "K": dim, "LIMIT": tiling.limit}
        self._by_rows(matmul.back_kernel, arguments, hidden, **constants, **tiles)
        return grad_pre, parts.sum(1), weighted

    def weight_gradient(self, by_token: Tensor, by_row: Tensor, token_side_first: bool) -> Tensor:
        by_token = by_token.contiguous()
        left, right = (by_token, by_row) if token_side_first else (by_row, by_token)
        m, n = left.shape[1], right.shape[1]
        tiles = launch.tile("weight", n, m, left)
        out = left.new_empty(len(self.ends), m, n)
        grid = cdiv(m, tiles["BM"]) * cdiv(n, tiles["BN"]), len(self.ends)
        constants = {"M": m, "N": n, "GATHER_LEFT": token_side_first, **tiles}
        arguments = left, right, self.tiling.tokens, self.ends, out
        launch.run(matmul.weight_kernel, grid, arguments, constants)
        return out

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        return sum_by_expert(grad_pre, self.ends)
