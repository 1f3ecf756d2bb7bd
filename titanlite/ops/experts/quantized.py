"""The experts' matmuls in 8 bits, quantised by PyTorch's operators.

Each expert's rows are padded to `alignment`, since they are the contracted dimension of its weight
gradient. For MXFP8 that is 128, a whole tile of scales, so no tile holds two experts' scales.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.experts.grouped import ExpertTiling
from titanlite.ops.experts.grouped_matmuls import GroupedMatmuls, Multiply
from titanlite.ops.experts.rows import RowOps
from titanlite.ops.quant.formats import (
    E4M3,
    Precision,
    Quantized,
    as_e8m0,
    fp8_scale,
    largest_magnitude,
    quantize,
    scale_tiles,
    to_fp8,
)


def alignment(recipe: str) -> int:
    return {"": 1, "mxfp8": 128}.get(recipe, 16)


def _one_scale(x: Tensor, amax: Tensor) -> Quantized:
    """Quantise with one scale, repeated for each row, since the hardware takes only row scales."""
    return to_fp8(x, fp8_scale(amax, E4M3, power_of_two=False).expand(*x.shape[:-1], 1))


class QuantizedMatmuls(GroupedMatmuls):
    def __init__(self, tiling: ExpertTiling, row_ops: RowOps, precision: Precision) -> None:
        super().__init__(tiling, row_ops)
        self.recipe, self.emulate = precision
        self.mx = precision.recipe == "mxfp8"

    def multiplier(self, source: Tensor, weight: Tensor, by_token: bool) -> Multiply:
        # Tokens are quantised before they are gathered: once each, and half the bytes to move.
        source = source if by_token else self._zero_padding(source)
        if self.recipe == "tensorwise":
            left = _one_scale(source, self.local_amax(source) if by_token else source.abs().amax())
            right = _one_scale(weight.mT, weight.abs().amax((1, 2), keepdim=True))
        else:
            left, right = quantize(source, self.recipe), quantize(weight.mT, self.recipe)

        def multiply(rows: slice, columns: slice) -> Tensor:
            if by_token:
                data = self.row_ops.gather(left.data.view(torch.uint8), rows)
                scale = left.scale.index_select(0, self.tiling.tokens[rows])
            else:
                data, scale = left.data.view(torch.uint8)[rows], left.scale[rows]
            return self.scaled_product(Quantized(data.view(E4M3), scale), right, rows, columns)

        return multiply

    def scaled_product(
        self, a: Quantized, weight: Quantized, rows: slice, columns: slice
    ) -> Tensor:
        """Multiply `a`, which holds these rows, by some columns of [experts, out, in] transposed."""
        b = Quantized(*(each[:, columns].contiguous() for each in weight))
        ends, dtype = self.tiling.order.ends_within(rows), self.tiling.dtype
        if self.emulate:
            return F.grouped_mm(a.dequantize().to(dtype), b.dequantize().to(dtype).mT, offs=ends)
        if self.mx:
            scales = (
                as_e8m0(scale_tiles(a.scale).view(len(a.data), -1)),
                as_e8m0(scale_tiles(b.scale).flatten(1)),
            )
        else:
            scales = a.scale.reciprocal().flatten(), b.scale.reciprocal().flatten(1)
        return torch_private.scaled_grouped_mm(
            a.data, b.data.mT, *scales, offs=ends, out_dtype=torch.bfloat16
        )

    def outer_products(
        self, by_token: Tensor, by_row: Tensor, token_side_first: bool
    ) -> Callable[[slice], Tensor]:
        tiling = self.tiling
        shared = self._quantize_columns(self._zero_padding(by_row), None)
        amax = self.local_amax(by_token) if self.recipe == "tensorwise" else None

        def multiply(columns: slice) -> Tensor:
            gathered = self._quantize_columns(
                self._zero_padding(self.row_ops.gather(by_token[:, columns], tiling.all_rows)), amax
            )
            a, b = (gathered, shared) if token_side_first else (shared, gathered)
            return self.scaled_outer_products(a, b)

        return multiply

    def scaled_outer_products(self, a: Quantized, b: Quantized) -> Tensor:
        """Both are quantised along each expert's rows, as [width, rows]."""
        ends, dtype = self.tiling.order.ends, self.tiling.dtype
        if self.emulate:
            left, right = (self._dequantize_columns(t).T.contiguous().to(dtype) for t in (a, b))
            return F.grouped_mm(left.T, right, offs=ends)
        scales = [
            self._tiles_by_expert(t.scale) if self.mx else t.scale.reciprocal().flatten()
            for t in (a, b)
        ]
        return torch_private.scaled_grouped_mm(
            a.data, b.data.T, *scales, offs=ends, out_dtype=torch.bfloat16
        )

    def _zero_padding(self, rows: Tensor) -> Tensor:
        """Zero the padding rows, so that they affect no scale."""
        return rows.masked_fill(self.tiling.is_padding[:, None], 0)

    def local_amax(self, tokens: Tensor) -> Tensor:
        """Return the amax of the tokens with an expert here. The rest only fill a dispatch buffer."""
        absent = (self.tiling.order.slots == len(self.tiling.order.pairs) - 1).all(1)
        return largest_magnitude(tokens, 1).masked_fill(absent, 0).amax()

    @functools.cached_property
    def owners(self) -> Tensor:
        """The expert of each aligned run of rows. Runs past the end, all zero, go to the last."""
        ends, align = self.tiling.order.ends, alignment(self.recipe)
        starts = torch.arange(
            0, len(self.tiling.order.pairs), align, device=ends.device, dtype=ends.dtype
        )
        return torch.searchsorted(ends, starts, right=True).clamp(max=len(ends) - 1)

    def _quantize_columns(self, rows: Tensor, amax: Tensor | None) -> Quantized:
        """Quantise along each expert's rows, as [width, rows]. FP8 scales are [experts, width]."""
        if self.mx:
            return quantize(rows.T, self.recipe)
        runs = rows.unflatten(0, (len(self.owners), -1))
        experts = rows.new_zeros(len(self.tiling.order.ends), rows.shape[1], dtype=torch.float32)
        if self.recipe == "tensorwise":
            experts += rows.abs().amax() if amax is None else amax
        else:  # A maximum is the same in any order.
            maxima = runs.abs().amax(1).float()
            experts.scatter_reduce_(0, self.owners[:, None].expand_as(maxima), maxima, "amax")
        scale = fp8_scale(experts, E4M3, power_of_two=self.recipe == "rowwise")
        data = to_fp8(runs.permute(2, 0, 1), scale.index_select(0, self.owners).T[..., None]).data
        return Quantized(data.flatten(1), scale)

    def _dequantize_columns(self, columns: Quantized) -> Tensor:
        if self.mx:
            return columns.dequantize()
        scale = columns.scale.index_select(0, self.owners).T[..., None]
        runs = columns.data.unflatten(1, (len(self.owners), -1))
        return Quantized(runs, scale).dequantize().flatten(1)

    def _tiles_by_expert(self, scale: Tensor) -> Tensor:
        """Order the scales for the hardware: one expert's tiles, row by row, and then the next's."""
        tiles = scale_tiles(scale)
        ends, align = self.tiling.order.ends, alignment(self.recipe)
        in_use = torch.arange(tiles.shape[1], device=ends.device) < ends[-1] // align
        owners = self.owners.masked_fill(~in_use, len(ends)).expand(tiles.shape[:2])
        ordered = tiles.flatten(0, 1).index_select(0, owners.flatten().argsort(stable=True))
        return as_e8m0(ordered.view(len(tiles) * 128, -1))
