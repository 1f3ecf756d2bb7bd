"""LoRA: freeze the model, and give some weights a trainable low-rank term `scale * b @ a`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config.schema import Lora
from titanlite.nn.config import ModelConfig
from titanlite.nn.decoder import Decoder
from titanlite.nn.experts import Experts
from titanlite.nn.init import ZEROS, Init
from titanlite.nn.roles import Role, module_roles
from titanlite.ops.experts.adapted import Adapters
from titanlite.transforms.patterns import check_patterns
from titanlite.transforms.wrap import wrap

ADAPTER = "_lora_"
"""An adapter is named after its weight: `weight_lora_a`, `w13_lora_b`."""


def is_adapter(name: str) -> bool:
    return ADAPTER in name


def scale(config: Lora) -> float:
    return (config.alpha or config.rank) / config.rank


def add_adapters(model: Decoder, config: Lora, dtype: torch.dtype) -> None:
    """Change a model on the meta device. A target is a whole part, or run of parts, of a name."""
    modules = {
        name: module
        for name, module, role in module_roles(model)
        if isinstance(module, nn.Linear | Experts) and role in (Role.MATRIX, Role.EXPERT)
    }
    check_patterns("lora.targets", config.targets, modules, _is_part)
    model.requires_grad_(False)
    for name, module in modules.items():
        if not _is_target(config, name):
            continue
        if isinstance(module, Experts):
            _add_factors(module, "w13", config.rank, dtype)
            _add_factors(module, "w2", config.rank, dtype)
            wrap(module, functools.partial(_adapters_of, module, scale(config)), "adapters")
        else:
            _add_factors(module, "weight", config.rank, dtype)
            wrap(module, functools.partial(_adapted_linear, module, scale(config)))


def adapts_experts(config: Lora, model: ModelConfig) -> bool:
    names = [f"layers.{layer}.moe.experts" for layer in model.moe_layers]
    return bool(config.rank) and any(_is_target(config, name) for name in names)


def _adapted_linear(linear: Any, scale: float, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    out = forward(x)
    return out + F.linear(F.linear(x, linear.weight_lora_a) * scale, linear.weight_lora_b)


def _adapters_of(experts: Any, scale: float, _: Callable[[], None]) -> Adapters:
    return Adapters(
        *_padded(experts.w13_lora_a * scale, experts.w13_lora_b),
        *_padded(experts.w2_lora_a * scale, experts.w2_lora_b),
    )


def _padded(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Pad the rank to a multiple of 8, because grouped matmuls want strides of 16 bytes."""
    pad = -a.shape[1] % 8
    return F.pad(a, (0, 0, 0, pad)), F.pad(b, (0, pad))


def _is_target(config: Lora, name: str) -> bool:
    return not config.targets or any(_is_part(target, name) for target in config.targets)


def _is_part(target: str, name: str) -> bool:
    return f".{target}." in f".{name}."


def _add_factors(module: nn.Module, weight: str, rank: int, dtype: torch.dtype) -> None:
    *experts, outputs, inputs = getattr(module, weight).shape
    # This is the variance of PEFT's initialisation. With b at zero the model starts as its base.
    factors = {
        "a": ((*experts, rank, inputs), Init(1 / math.sqrt(3 * inputs), per_expert=bool(experts))),
        "b": ((*experts, outputs, rank), ZEROS),
    }
    for factor, (shape, init) in factors.items():
        name = weight + ADAPTER + factor
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        module.register_parameter(name, nn.Parameter(tensor))
        vars(module).setdefault("inits", {})[name] = init
