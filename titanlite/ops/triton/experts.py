"""The experts' matmuls on our kernels. No gathered copy of the input or its gradient ever exists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from titanlite.ops.grouped import Work
from titanlite.ops.triton import matmul, sums
from titanlite.ops.triton.launch import Launch, architecture, launch, tile

Tiles = Callable[[str, int, int, torch.dtype], dict[str, int]]

LANES = 256
"""Up to this many experts share one binary, so the start-up check runs the one that trains."""


class TritonMatmuls:
    def __init__(self, work: Work, run: Launch = launch, tiles: Tiles | None = None) -> None:
        self.work, self.run = work, run
        self.ends, self.rows = work.order.ends, len(work.tokens)
        self.tiles = tiles or (lambda *key: tile(architecture(self.ends.device), *key))

    def _by_rows(self, kernel: Any, arguments: tuple[Any, ...], n: int, **constants: Any) -> None:
        experts = len(self.ends)
        grid = (cdiv(self.rows, constants["BM"]) + experts) * cdiv(n, constants["BN"])
        lanes = max(LANES, next_power_of_2(experts))
        self.run(kernel, (grid,), (*arguments, experts), {"LANES": lanes, **constants})

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Tensor]:
        work, hidden, dim = self.work, w13.shape[1] // 2, x.shape[1]
        if dim % 8 or hidden % 8:
            raise ValueError(f"the widths {dim} and {hidden} must be multiples of 8")
        pre, weighted = x.new_empty(self.rows, 2 * hidden), x.new_empty(self.rows, hidden)
        bias = None if b13 is None else b13.contiguous()
        arguments = (
            x.contiguous(),
            work.tokens,
            w13.contiguous(),
            bias,
            work.scores,
            self.ends,
            pre,
            weighted,
        )
        constants = {"N": hidden, "K": dim, "LIMIT": work.limit}
        tiles = self.tiles("up", hidden, dim, x.dtype)
        self._by_rows(matmul.up_kernel, arguments, hidden, **constants, **tiles)
        return pre, weighted

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        slots = self.work.order.slots.contiguous()
        _, k, dim = weight.shape
        out = rows.new_empty(len(slots), dim)
        strides = dict(zip(("EXPERT_STRIDE", "K_STRIDE", "N_STRIDE"), weight.stride(), strict=True))
        tiles = self.tiles("down", dim, k, rows.dtype)
        tokens_each = 128 if rows.is_cpu else 4  # The interpreter's time goes by programs.
        for columns in self.work.column_blocks:
            n = columns.stop - columns.start
            products = rows.new_empty(self.rows, n)
            arguments = rows, weight[..., columns], self.ends, products, n // 8
            self._by_rows(matmul.down_kernel, arguments, n, K=k, **strides, **tiles)
            self.run(
                sums.combine_kernel,
                (cdiv(len(slots), tokens_each), cdiv(n, 256)),
                (products, slots, self.ends, out[:, columns], len(slots), n // 8, len(self.ends)),
                {"OUT_STRIDE": dim, "TOP_K": slots.shape[1], "BM": tokens_each, "BN": 256},
            )
            del products, arguments
        return out

    def back(self, grad: Tensor, w2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        work, (_, dim, hidden) = self.work, w2.shape
        tiles = self.tiles("back", hidden, dim, grad.dtype)
        grad_pre, weighted = torch.empty_like(pre), pre.new_empty(self.rows, hidden)
        parts = work.scores.new_empty(self.rows, cdiv(hidden, tiles["BN"]))
        arguments = (
            grad,
            work.tokens,
            w2.contiguous(),
            pre,
            work.scores,
            self.ends,
            grad_pre,
            weighted,
            parts,
        )
        constants = {"N": hidden, "K": dim, "LIMIT": work.limit}
        self._by_rows(matmul.back_kernel, arguments, hidden, **constants, **tiles)
        return grad_pre, parts.sum(1), weighted

    def weight_gradient(self, by_token: Tensor, by_row: Tensor, token_side_first: bool) -> Tensor:
        left, right = (by_token.contiguous(), by_row)[:: 1 if token_side_first else -1]
        m, n = left.shape[1], right.shape[1]
        tiles = self.tiles("weight", n, m, left.dtype)
        out = left.new_empty(len(self.ends), m, n)
        grid = cdiv(m, tiles["BM"]) * cdiv(n, tiles["BN"]), len(self.ends)
        constants = {"M": m, "N": n, "GATHER_LEFT": token_side_first, **tiles}
        self.run(
            matmul.weight_kernel, grid, (left, right, self.work.tokens, self.ends, out), constants
        )
        return out

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        out = grad_pre.new_empty(len(self.ends), n := grad_pre.shape[1])
        self.run(
            sums.bias_kernel,
            (cdiv(n, 128), len(out)),
            (grad_pre, self.ends, out),
            {"N": n, "BM": 32, "BN": 128},
        )
        return out
