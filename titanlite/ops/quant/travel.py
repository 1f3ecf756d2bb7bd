"""The form in which rows go to experts on other ranks: in 8 bits, if the experts compute in them.

Scales are powers of two. So the experts, which quantise what arrives along the same rows, get the
values that they would have made of the original. The weights' gradients, which are scaled along
the columns, and a tensorwise recipe round a second time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from titanlite.ops.compiler import fused_over_rows
from titanlite.ops.quant.formats import E4M3, Quantized, quantize


class Format(NamedTuple):
    recipe: str = ""
    """If it is empty, rows travel as they are."""
    compiler: str = ""

    def pack(self, rows: Tensor) -> Sequence[Tensor]:
        """Return tensors with a row for each of `rows`."""
        if not self.recipe:
            return [rows]
        data, scale = fused_over_rows(_quantize, self.compiler)(rows, self.recipe == "mxfp8")
        return [data.view(torch.uint8), scale]

    def unpack(self, packed: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if not self.recipe:
            return packed[0]
        data, scale = packed
        return fused_over_rows(_dequantize, self.compiler)(data.view(E4M3), scale, dtype)


def _quantize(rows: Tensor, in_blocks: bool) -> Quantized:
    return quantize(rows, "mxfp8" if in_blocks else "rowwise")


def _dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return Quantized(data, scale).dequantize().to(dtype)
