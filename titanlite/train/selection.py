"""Chooses each op's implementation, and on a GPU proves it against its reference before step 1."""

import dataclasses
import functools
import logging
from typing import Any

import torch

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.converters import recipes
from titanlite.nn.lora import adapts_experts
from titanlite.nn.shape import Shape
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.choices import OPS, candidates, triton_obstacle
from titanlite.ops.kernels import Kernels, choose_kernels
from titanlite.ops.quantize import native_recipes
from titanlite.parallel.world import World
from titanlite.train.device import device_name

log = logging.getLogger(__name__)


def select_kernels(config: Config, shape: Shape, world: World, dtype: torch.dtype) -> Kernels:
    device = world.device
    kernels = choose_kernels(device, dtype, config.training.workspace_mib)
    sizes = Sizes(
        shape.dim,
        shape.moe_inter_dim,
        shape.swiglu_limit,
        shape.moe_bias,
        shape.vocab_size,
        shape.qk_width,
        shape.v_width,
    )
    compiled = config.compile.components if config.compile.enable else []

    kernels = dataclasses.replace(
        kernels,
        experts_compiler=config.compile.backend * ("model" in compiled),
        loss_compiler=config.compile.backend * ("loss" in compiled),
    )

    def problem(op: str, name: str) -> str | None:
        if name == "triton" and (obstacle := triton_obstacle(device)):
            return obstacle
        change: dict[str, Any] = {op: name}
        return Checker(sizes, device, dtype).problem(op, dataclasses.replace(kernels, **change))

    _check_formats(config, world, dtype)
    chosen: dict[str, Any] = {}
    for op in OPS:
        if op == "experts" and not shape.moe_layers:
            continue
        forced = getattr(config.kernels, op, "auto")
        if forced == "triton" and (obstacle := triton_obstacle(device)):
            raise UserError(
                f'kernels.{op} = "triton" cannot be used: {obstacle}. Set it to "auto".'
            )
        names = candidates(op, device, dtype)
        if op == "experts" and (
            adapts_experts(config.lora, shape)
            or recipes(config.model.converters, config.quantize)[1]
        ):
            if forced == "triton":
                raise UserError(
                    'kernels.experts = "triton" has no LoRA and no 8-bit experts. Set it to "auto".'
                )
            if names[0] == "triton":
                log.warning(
                    "With LoRA or 8-bit experts this card uses grouped_mm, which waits for the host."
                )
            if device.type == "cuda" and (
                why := next(filter(None, world.gather(problem(op, "grouped_mm"))), None)
            ):
                raise UserError(
                    f"grouped_mm fails its check ({why}), and LoRA and 8-bit experts need it. Turn "
                    "them off."
                )
            names = ["grouped_mm"]
        elif forced != "auto" or (op == "loss" and "loss" in compiled):
            names = list(dict.fromkeys(["torch" if forced == "auto" else forced, *names]))
        # On a CPU, PyTorch's paths are the very ones that the tests run.
        while len(names) > 1 and (device.type == "cuda" or names[0] == "triton"):
            # Every rank hears of every failure, so that all of them fall back together.
            failures = [
                (rank, why) for rank, why in enumerate(world.gather(problem(op, names[0]))) if why
            ]
            if not failures:
                break
            log.warning(
                "The %s kernel for %s fails on rank %d: %s. All ranks fall back to %s, which may "
                "be slower.",
                names[0],
                op,
                *failures[0],
                names[1],
            )
            names.pop(0)
        chosen[op] = names[0]
    return dataclasses.replace(kernels, **chosen)


def _check_formats(config: Config, world: World, dtype: torch.dtype) -> None:
    """An 8-bit format has no fallback: emulating it would only be slower than bf16."""
    if world.device.type != "cuda" or config.quantize.emulate:
        return
    linear, experts = recipes(config.model.converters, config.quantize)

    def check(recipe: str, grouped: bool) -> None:
        what, supported = (
            "experts" if grouped else "linear layers",
            native_recipes(world.device, grouped),
        )
        remedy = "Change model.converters, or set quantize.emulate = true for the numerics without the speed."
        if recipe not in supported:
            raise UserError(
                f"{device_name(world.device)} has no {recipe} for {what}. It supports "
                f"{', '.join([*supported, 'bfloat16'])}. {remedy}"
            )
        if dtype != torch.bfloat16:
            raise UserError(f'{recipe} needs training.mixed_precision_param = "bfloat16". {remedy}')
        if why := Checker(Sizes(), world.device, dtype).quantized_problem(recipe, grouped):
            raise UserError(f"{recipe} for {what} fails its check on this card: {why}. {remedy}")

    for recipe, grouped in ((linear, False), (experts, True)):
        if recipe:
            world.on_each(functools.partial(check, recipe, grouped))
