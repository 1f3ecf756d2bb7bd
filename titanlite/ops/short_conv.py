"""A short causal convolution of each channel, and then SiLU. Backward keeps only the input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def short_conv(x: Tensor, weight: Tensor, positions: Tensor, past: Tensor | None = None) -> Tensor:
    """`x` is [batch, seq, channels], and `weight` is [channels, taps], with the current token last.

    A token reaches back no further than its position, so never into another document. When
    generating, `past` has the taps - 1 tokens before `x`, and is moved on.
    """
    if past is None:
        return _ShortConv.apply(x, weight, positions)
    joined = torch.cat([past, x], 1)
    past.copy_(joined[:, x.shape[1] :])
    return F.silu(_convolve(_taps(joined, positions), weight)).to(x.dtype)


def _taps(joined: Tensor, positions: Tensor) -> list[Tensor]:
    """Return what each tap reads, the earliest first. `joined` starts with the tokens before."""
    seq = positions.shape[1]
    reach = joined.shape[1] - seq
    return [_within(positions, reach - n, joined[:, n : n + seq]) for n in range(reach + 1)]


def _within(positions: Tensor, distance: int, x: Tensor) -> Tensor:
    return torch.where(positions[..., None] >= distance, x, 0) if distance else x


def _convolve(taps: list[Tensor], weight: Tensor) -> Tensor:
    first, *others = weight.float().unbind(1)
    total = taps[0] * first
    for tap, factor in zip(taps[1:], others, strict=True):
        total = torch.addcmul(total, tap, factor)
    return total


class _ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, positions)
        taps = _taps(F.pad(x, (0, 0, weight.shape[1] - 1, 0)), positions)
        return F.silu(_convolve(taps, weight)).to(x.dtype).view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, positions = ctx.saved_tensors
        reach = weight.shape[1] - 1
        taps = _taps(F.pad(x, (0, 0, reach, 0)), positions)
        total = _convolve(taps, weight)
        sigmoid = total.sigmoid()
        grad = grad * sigmoid * (1 + total * (1 - sigmoid))
        grad_weight = torch.stack([(grad * tap).sum((0, 1)) for tap in taps], 1)
        later = [
            F.pad(_within(positions, distance, grad), (0, 0, 0, distance))[:, distance:]
            for distance in range(reach, -1, -1)
        ]
        return _convolve(later, weight).to(x.dtype), grad_weight.to(weight.dtype), None
