"""LoRA: freeze the model, and give some weights a trainable low-rank term `scale * b @ a`."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from titanlite.config.schema import Lora
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import ZEROS, Init
from titanlite.nn.layers import Linear
from titanlite.nn.moe import Experts
from titanlite.nn.names import check_patterns
from titanlite.nn.shape import Shape

ADAPTER = "_lora_"
"""An adapter is named after its weight: `weight_lora_a`, `w13_lora_b`."""


def is_adapter(name: str) -> bool:
    return ADAPTER in name


def scale(config: Lora) -> float:
    return (config.alpha or config.rank) / config.rank


def add_adapters(model: Decoder, config: Lora, dtype: torch.dtype) -> None:
    """Change a model on the meta device. A target is a whole part, or run of parts, of a name."""
    modules = {
        n: m
        for n, m in model.named_modules()
        if isinstance(m, Linear | Experts) and ".router." not in n
    }
    check_patterns("lora.targets", config.targets, modules, _is_part)
    model.requires_grad_(False)
    for name, module in modules.items():
        if _is_target(config, name):
            _adapt(
                module, ("weight",) if isinstance(module, Linear) else ("w13", "w2"), config, dtype
            )


def adapts_experts(config: Lora, shape: Shape) -> bool:
    names = [f"layers.{layer}.moe.experts" for layer in shape.moe_layers]
    return bool(config.rank) and any(_is_target(config, name) for name in names)


def _is_target(config: Lora, name: str) -> bool:
    return not config.targets or any(_is_part(target, name) for target in config.targets)


def _is_part(target: str, name: str) -> bool:
    return f".{target}." in f".{name}."


def _adapt(
    module: Linear | Experts, weights: Sequence[str], config: Lora, dtype: torch.dtype
) -> None:
    module.lora_scale = scale(config)
    for name in weights:
        *experts, outputs, inputs = getattr(module, name).shape
        # The variance of PEFT's initialisation. With b at zero the model starts equal to its base.
        parts = {
            "a": (
                (*experts, config.rank, inputs),
                Init(1 / math.sqrt(3 * inputs), per_expert=bool(experts)),
            ),
            "b": ((*experts, outputs, config.rank), ZEROS),
        }
        for part, (shape, init) in parts.items():
            module.register_parameter(
                name + ADAPTER + part, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
            )
            module.inits[name + ADAPTER + part] = init
