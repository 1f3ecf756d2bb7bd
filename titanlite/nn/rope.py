"""Rotary frequencies: plain, stretched as in Llama 3.1, or stretched by YaRN."""

import math

import torch
from torch import Tensor

from titanlite.nn.context import Rotation
from titanlite.nn.shape import Shape


def rotation(shape: Shape, positions: Tensor) -> Rotation:
    """Return fp32 tables of [batch, seq, 1, rope width / 2] for `positions` [batch, seq]."""
    angles = positions[..., None, None].float() * _frequencies(shape, positions.device)
    if shape.rope_scaling == "yarn" and not shape.mscale:
        return Rotation(
            angles.cos() * _temperature(shape, 1), angles.sin() * _temperature(shape, 1)
        )
    return Rotation(angles.cos(), angles.sin())


def softmax_scale(shape: Shape) -> float:
    boost = _temperature(shape, shape.mscale) if shape.rope_scaling == "yarn" else 1.0
    return boost**2 / math.sqrt(shape.qk_width)


def _temperature(shape: Shape, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(shape.rope_factor, 1))


def _frequencies(shape: Shape, device: torch.device) -> Tensor:
    width = shape.rope_width
    index = torch.arange(width // 2, device=device, dtype=torch.float32)
    plain = 1 / shape.rope_theta ** (2 * index / width)
    if shape.rope_scaling == "none":
        return plain
    if shape.rope_scaling == "llama3":
        turns = plain * shape.original_seq_len / (2 * math.pi)
        stretched = (shape.high_freq_factor - turns) / (
            shape.high_freq_factor - shape.low_freq_factor
        )
    else:
        first, last = (
            width / 2 * math.log(shape.original_seq_len / (2 * math.pi * beta), shape.rope_theta)
            for beta in (shape.beta_fast, shape.beta_slow)
        )
        if shape.yarn_truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        stretched = (index - first) / (last - first or 0.001)
    return torch.lerp(plain, plain / shape.rope_factor, stretched.clamp(0, 1))
