"""8-bit formats. Values and scales are torchao's, along the last dimension, which is contracted.

One difference: an MX block with an infinity gets the NaN scale. torchao gives it the largest
finite one, under which a product could come out finite.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MX_BLOCK = 32
E8M0_BIAS, E8M0_NAN = 127, 255


class Precision(NamedTuple):
    recipe: str = ""
    """It is tensorwise, rowwise, rowwise_with_gw_hp or mxfp8, or empty for no quantisation."""
    emulate: bool = False
    """Multiply the same quantised values in high precision."""

    @property
    def multiple(self) -> int:
        """The number that the matmuls' widths must be a multiple of."""
        return MX_BLOCK if self.recipe == "mxfp8" else 16


HIGH = Precision()


class Quantized(NamedTuple):
    data: Tensor
    scale: Tensor
    """In FP8, the fp32 factor that the values were multiplied by, for the tensor or for each row.
    In MXFP8, the uint8 exponent of the factor that each block of 32 was divided by."""

    def dequantize(self) -> Tensor:
        if self.scale.dtype != torch.uint8:
            return self.data.float() * self.scale.reciprocal()
        factor = torch.exp2(self.scale - float(E8M0_BIAS)).masked_fill(
            self.scale == E8M0_NAN, torch.nan
        )
        return (self.data.float().unflatten(-1, (-1, MX_BLOCK)) * factor[..., None]).flatten(-2)


def quantize(x: Tensor, recipe: str, dtype: torch.dtype = E4M3) -> Quantized:
    """Quantise `x` into contiguous memory, so `quantize(x.T)` makes the transposed copy directly."""
    if recipe == "mxfp8":
        return _to_mx(x)
    if recipe == "tensorwise":
        return to_fp8(x, fp8_scale(x.abs().amax(), dtype, power_of_two=False), dtype)
    return to_fp8(x, fp8_scale(x.abs().amax(-1, keepdim=True), dtype, power_of_two=True), dtype)


def largest_magnitude(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return `x.abs().amax(dim)` in one pass."""
    return torch.linalg.vector_norm(x, torch.inf, dim)


def fp8_scale(amax: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    """Return the factor that fits `amax` to `dtype`. Infinity gives 0, and so NaN in the data."""
    scale = (torch.finfo(dtype).max / amax.double().clamp(min=1e-12)).float()
    return scale.log2().floor().exp2() if power_of_two else scale


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype = E4M3) -> Quantized:
    limit = torch.finfo(dtype).max
    scaled = x.to(torch.float32, copy=True).mul_(scale).clamp_(-limit, limit)
    return Quantized(scaled.to(dtype, memory_format=torch.contiguous_format), scale)


def _to_mx(x: Tensor) -> Quantized:
    blocks = x.unflatten(-1, (-1, MX_BLOCK))
    needed = blocks.abs().amax(-1, keepdim=True).float() / torch.finfo(E4M3).max
    # Round up, so that the block's largest value does not saturate.
    power = needed.log2().ceil().clamp(-E8M0_BIAS, E8M0_BIAS)
    factor = (
        torch.exp2(-power)
        .masked_fill(power == -E8M0_BIAS, 1.0)
        .masked_fill(~needed.isfinite(), torch.nan)
    )
    exponent = (power + E8M0_BIAS).masked_fill(~needed.isfinite(), E8M0_NAN).to(torch.uint8)
    return Quantized(to_fp8(blocks, factor).data.flatten(-2), exponent.squeeze(-1).contiguous())


def scale_tiles(scale: Tensor) -> Tensor:
    """Arrange MX scales [..., rows, blocks] for the hardware, as [..., rows / 128, blocks / 4, 512].

    Within a tile, the four scales of rows r, r + 32, r + 64 and r + 96 lie side by side.
    """
    padded = F.pad(scale, (0, -scale.shape[-1] % 4, 0, -scale.shape[-2] % 128))
    split = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32))
    return split.transpose(-4, -2).flatten(-3).contiguous()


def as_e8m0(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e8m0fnu)


def native_recipes(device: torch.device, grouped: bool) -> list[str]:
    """Return the recipes that PyTorch's scaled matmuls, plain or grouped, can run on this card."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if grouped:
        return {9: ["tensorwise", "rowwise"], 10: ["mxfp8"]}.get(capability[0], [])
    recipes = []
    if capability >= (8, 9):
        recipes += ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
    if capability >= (10, 0):
        recipes.append("mxfp8")
    return recipes
