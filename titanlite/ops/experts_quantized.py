"""The experts' matmuls in 8 bits.

Each expert's rows are padded to `alignment`, since they are the contracted dimension of its weight
gradient. For MXFP8 that is 128, a whole tile of scales, so no tile holds two experts' scales.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.experts_torch import Multiply, TorchMatmuls
from titanlite.ops.grouped import Work
from titanlite.ops.quantize import (
    E4M3,
    Precision,
    Quantized,
    as_e8m0,
    fp8_scale,
    quantize,
    scale_tiles,
    to_fp8,
)

# Private in 2.11 to 2.14, and what torchao calls. Its result is always bf16.
scaled_grouped_mm: Callable[..., Tensor] = torch._scaled_grouped_mm


def alignment(recipe: str) -> int:
    return {"": 1, "mxfp8": 128}.get(recipe, 16)


def _one_scale(x: Tensor, amax: Tensor) -> Quantized:
    """The hardware takes only a scale for each row, so a tensor's one scale is repeated."""
    return to_fp8(x, fp8_scale(amax, E4M3, power_of_two=False).expand(*x.shape[:-1], 1))


class QuantizedMatmuls(TorchMatmuls):
    def __init__(self, work: Work, compiler: str, precision: Precision) -> None:
        super().__init__(work, compiler)
        self.recipe, self.emulate = precision
        self.mx = precision.recipe == "mxfp8"

    def multiplier(self, source: Tensor, weight: Tensor, by_token: bool) -> Multiply:
        # Tokens are quantised before they are gathered: once each, and half the bytes to move.
        dtype = source.dtype
        source = source if by_token else self._real(source)
        if self.recipe == "tensorwise":
            left = _one_scale(source, self._largest(source) if by_token else source.abs().amax())
            right = _one_scale(weight.mT, weight.abs().amax((1, 2), keepdim=True))
        else:
            left, right = quantize(source, self.recipe), quantize(weight.mT, self.recipe)

        def multiply(rows: slice, columns: slice) -> Tensor:
            parts = (left.data.view(torch.uint8), left.scale)
            data, scale = (
                t.index_select(0, self.work.tokens[rows]) if by_token else t[rows] for t in parts
            )
            a, b = (
                Quantized(data.view(E4M3), scale),
                Quantized(*(t[:, columns].contiguous() for t in right)),
            )
            ends = self.work.order.ends_within(rows)
            if self.emulate:
                return F.grouped_mm(
                    a.dequantize().to(dtype), b.dequantize().to(dtype).mT, offs=ends
                )
            if self.mx:
                scales = (
                    as_e8m0(scale_tiles(a.scale).view(len(data), -1)),
                    as_e8m0(scale_tiles(b.scale).flatten(1)),
                )
            else:
                scales = a.scale.reciprocal().flatten(), b.scale.reciprocal().flatten(1)
            return scaled_grouped_mm(
                a.data, b.data.mT, *scales, offs=ends, out_dtype=torch.bfloat16
            )

        return multiply

    def outer_products(
        self, by_token: Tensor, by_row: Tensor, token_side_first: bool
    ) -> Callable[[slice], Tensor]:
        work = self.work
        shared = self._by_columns(self._real(by_row), None)
        amax = self._largest(by_token) if self.recipe == "tensorwise" else None

        def multiply(columns: slice) -> Tensor:
            gathered = self._by_columns(
                self._real(by_token[:, columns].index_select(0, work.tokens)), amax
            )
            a, b = (gathered, shared) if token_side_first else (shared, gathered)
            if self.emulate:
                left, right = (
                    self._expand(each).T.contiguous().to(by_row.dtype) for each in (a, b)
                )
                return F.grouped_mm(left.T, right, offs=work.order.ends)
            scales = [
                self._tiles_by_expert(t.scale) if self.mx else t.scale.reciprocal().flatten()
                for t in (a, b)
            ]
            return scaled_grouped_mm(
                a.data, b.data.T, *scales, offs=work.order.ends, out_dtype=torch.bfloat16
            )

        return multiply

    def _real(self, rows: Tensor) -> Tensor:
        """Padding must reach no scale."""
        return rows.masked_fill(self.work.is_padding[:, None], 0)

    def _largest(self, tokens: Tensor) -> Tensor:
        """Of the tokens with an expert here. The others only fill a dispatch buffer."""
        absent = (self.work.order.slots == len(self.work.tokens) - 1).all(1)
        return tokens.abs().amax(1).masked_fill(absent, 0).amax()

    @functools.cached_property
    def _owners(self) -> Tensor:
        """The expert of each aligned run of rows. Those past the end, all zero, go to the last."""
        ends = self.work.order.ends
        starts = torch.arange(
            0, len(self.work.tokens), alignment(self.recipe), device=ends.device, dtype=ends.dtype
        )
        return torch.searchsorted(ends, starts, right=True).clamp(max=len(ends) - 1)

    def _by_columns(self, rows: Tensor, amax: Tensor | None) -> Quantized:
        """Quantise along each expert's rows, as [width, rows]. FP8 scales are [experts, width]."""
        if self.mx:
            return quantize(rows.T, self.recipe)
        runs = rows.unflatten(0, (len(self._owners), -1))
        experts = rows.new_zeros(len(self.work.order.ends), rows.shape[1], dtype=torch.float32)
        if self.recipe == "tensorwise":
            experts += rows.abs().amax() if amax is None else amax
        else:  # A maximum is the same in any order.
            maxima = runs.abs().amax(1).float()
            experts.scatter_reduce_(0, self._owners[:, None].expand_as(maxima), maxima, "amax")
        scale = fp8_scale(experts, E4M3, power_of_two=self.recipe == "rowwise")
        data = to_fp8(runs.permute(2, 0, 1), scale.index_select(0, self._owners).T[..., None]).data
        return Quantized(data.flatten(1), scale)

    def _expand(self, columns: Quantized) -> Tensor:
        if self.mx:
            return columns.dequantize()
        scale = columns.scale.index_select(0, self._owners).T[..., None]
        return (
            Quantized(columns.data.unflatten(1, (len(self._owners), -1)), scale)
            .dequantize()
            .flatten(1)
        )

    def _tiles_by_expert(self, scale: Tensor) -> Tensor:
        """The hardware wants all of one expert's tiles, row by row, and then the next expert's."""
        tiles = scale_tiles(scale)
        ends = self.work.order.ends
        in_use = torch.arange(tiles.shape[1], device=ends.device) < ends[-1] // alignment(
            self.recipe
        )
        owners = self._owners.masked_fill(~in_use, len(ends)).expand(tiles.shape[:2])
        ordered = tiles.flatten(0, 1).index_select(0, owners.flatten().argsort(stable=True))
        return as_e8m0(ordered.view(len(tiles) * 128, -1))
