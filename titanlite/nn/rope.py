"""Rotary frequencies: plain, stretched as in Llama 3.1, or stretched by YaRN."""

import math

import torch
from torch import Tensor

from titanlite.nn.config import ModelConfig


def rotation(config: ModelConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fp32 cosines and sines of `positions`, as [batch, seq, 1, rope width / 2]."""
    angles = positions[..., None, None].float() * _frequencies(config, positions.device)
    if config.rope_scaling == "yarn" and not config.mscale:
        temperature = _temperature(config, 1)
        return angles.cos() * temperature, angles.sin() * temperature
    return angles.cos(), angles.sin()


def softmax_scale(config: ModelConfig) -> float:
    boost = _temperature(config, config.mscale) if config.rope_scaling == "yarn" else 1.0
    return boost**2 / math.sqrt(config.qk_width)


def _temperature(config: ModelConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(config.rope_factor, 1))


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    width = config.rope_width
    index = torch.arange(width // 2, device=device, dtype=torch.float32)
    plain = 1 / config.rope_theta ** (2 * index / width)
    if config.rope_scaling == "none":
        return plain
    if config.rope_scaling == "llama3":
        turns = plain * config.original_seq_len / (2 * math.pi)
        stretched = (config.high_freq_factor - turns) / (
            config.high_freq_factor - config.low_freq_factor
        )
    else:
        first, last = (
            width / 2 * math.log(config.original_seq_len / (2 * math.pi * beta), config.rope_theta)
            for beta in (config.beta_fast, config.beta_slow)
        )
        if config.yarn_truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        stretched = (index - first) / (last - first or 0.001)
    return torch.lerp(plain, plain / config.rope_factor, stretched.clamp(0, 1))
