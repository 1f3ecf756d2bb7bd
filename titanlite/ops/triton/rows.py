"""The work between the experts' matmuls, as one pass over memory for each step."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv

from titanlite.ops.experts.grouped import ExpertTiling
from titanlite.ops.triton import launch, row_kernels, score_kernels, sums

SCORES_BLOCK = 512


class TritonRows:
    """The bias is added as the pre-activation is read, so that is never written."""

    def __init__(self, tiling: ExpertTiling, ids: Tensor, trains_bias: bool = False) -> None:
        self.tiling, self.ids = tiling, ids.contiguous()
        pairs, slots, ends = tiling.order
        self.routing = pairs, slots.contiguous(), tiling.pair_scores, self.ids, ends
        self.experts, self.trains_bias = len(ends), trains_bias
        self.bias_sums_of_blocks: list[Tensor] = []

    def gather(self, by_token: Tensor, rows: slice) -> Tensor:
        assert by_token.stride(1) == 1
        order, width = self.tiling.order, by_token.shape[1]
        out = by_token.new_empty(rows.stop - rows.start, width)
        tile = launch.row_tile(8, 512 // out.itemsize, out)
        tensors = by_token, order.pairs, order.ends, out
        sizes = rows.start, rows.stop, self.tiling.top_k, self.experts, width, by_token.stride(0)
        grid = cdiv(len(out), tile["BM"]), cdiv(width, tile["BN"])
        launch.run(row_kernels.gather_kernel, grid, (*tensors, *sizes), tile)
        return out

    def activate(self, pre: Tensor, bias: Tensor | None) -> Tensor:
        weighted = pre.new_empty(len(pre), pre.shape[1] // 2)
        tile = launch.row_tile(8, 128, pre)
        launch.run(
            row_kernels.activate_kernel,
            (cdiv(len(pre), tile["BM"]),),
            (*launch.contiguous(pre, bias), *self.routing, weighted, len(pre), self.experts),
            {"N": weighted.shape[1], "LIMIT": self.tiling.limit, **tile},
        )
        return weighted

    def activate_backward(
        self,
        grad: Tensor,
        rows: slice,
        pre: Tensor,
        bias: Tensor | None,
        grad_pre: Tensor,
        weighted: Tensor,
    ) -> Tensor:
        tiling, hidden = self.tiling, weighted.shape[1]
        # With the sums, a tile is tall so that there are few of them.
        tile = launch.row_tile(32 if self.trains_bias else 8, 128, pre)
        programs = cdiv(len(grad), tile["BM"]) + self.experts
        grad_scores = grad.new_empty(len(grad), dtype=torch.float32)
        bias_sums = tile_ends = None
        if self.trains_bias:
            bias_sums = grad_scores.new_empty(programs, 2 * hidden)
            tile_ends = torch.empty_like(tiling.order.ends)
        routing = *self.routing[:-1], tiling.order.ends_within(rows)
        results = grad_pre, weighted, grad_scores, bias_sums, tile_ends
        constants = {"N": hidden, "LIMIT": tiling.limit, "LANES": launch.lanes(self.experts)}
        launch.run(
            row_kernels.activate_backward_kernel,
            (programs,),
            (*launch.contiguous(grad, pre, bias), *routing, *results, rows.start, self.experts),
            {**constants, **tile, "num_warps": 8 if self.trains_bias else 4},
        )
        if bias_sums is not None and tile_ends is not None:
            dtype = pre.dtype if len(tiling.row_blocks) == 1 else torch.float32
            self.bias_sums_of_blocks.append(sum_by_expert(bias_sums, tile_ends, dtype))
        return grad_scores

    def combine(self, product: Callable[[slice], Tensor]) -> Tensor:
        return combine(self.tiling, product)

    def bias_gradient(self, grad_pre: Tensor) -> Tensor:
        """`activate_backward` has summed `grad_pre` as it made it."""
        return functools.reduce(torch.add, self.bias_sums_of_blocks).to(grad_pre.dtype)

    def gates(self) -> Tensor:
        gates = self.ids.new_empty(len(self.ids), self.experts, dtype=self.tiling.dtype)
        launch.run(
            score_kernels.gates_kernel,
            (cdiv(gates.numel(), SCORES_BLOCK),),
            (self.ids, self.tiling.pair_scores, gates, gates.numel(), self.experts),
            {"TOP_K": self.tiling.top_k, "BLOCK": SCORES_BLOCK},
        )
        return gates

    def score_gradient(self, by_row: Tensor, by_expert: Tensor | None) -> Tensor:
        order, out = self.tiling.order, by_row.new_empty(self.ids.shape)
        inputs = launch.contiguous(by_row, by_expert, self.ids, order.slots, order.ends)
        launch.run(
            score_kernels.score_gradient_kernel,
            (cdiv(out.numel(), SCORES_BLOCK),),
            (*inputs, out, out.numel(), self.experts),
            {"TOP_K": self.tiling.top_k, "BLOCK": SCORES_BLOCK},
        )
        return out


def combine(tiling: ExpertTiling, product: Callable[[slice], Tensor]) -> Tensor:
    """Sum each token's rows, one block of columns at a time, straight into the result."""
    slots = tiling.order.slots
    out = slots.new_empty(len(slots), tiling.dim, dtype=tiling.dtype)
    for columns in tiling.column_blocks:
        _sum_into(out[:, columns], product(columns), slots, None, tiling.order.ends)
    return out


def sum_by_expert(rows: Tensor, ends: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    width = rows.shape[1]
    out = rows.new_empty(len(ends), width, dtype=dtype)
    # A rank may have few experts, so narrow tiles are what gives the card enough programs.
    grid, constants = (cdiv(width, 64), len(ends)), {"N": width, "BM": 128, "BN": 64}
    launch.run(sums.bias_kernel, grid, (rows.contiguous(), ends, out), constants)
    return out


def sum_present(rows: Tensor, slots: Tensor, present: Tensor) -> Tensor:
    out = rows.new_empty(len(slots), rows.shape[1])
    _sum_into(out, rows, slots, present, None)
    return out


def _sum_into(
    out: Tensor, rows: Tensor, slots: Tensor, present: Tensor | None, ends: Tensor | None
) -> None:
    tokens, width = out.shape
    unit = math.gcd(width, 8)
    tile = launch.row_tile(4, 256, out)
    sizes = tokens, width // unit, 0 if ends is None else len(ends)
    launch.run(
        sums.combine_kernel,
        (cdiv(tokens, tile["BM"]), cdiv(width, tile["BN"])),
        (*launch.contiguous(rows, slots, present), ends, out, *sizes),
        {"UNIT": unit, "OUT_STRIDE": out.stride(0), "TOP_K": slots.shape[1], **tile},
    )
