"""Chooses each op's implementation, and on a GPU proves it against its reference before step 1."""

import dataclasses
import functools
import logging
from collections.abc import Callable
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
    _check_formats(config, world, dtype)
    compiled = config.compile.components if config.compile.enable else []
    kernels = dataclasses.replace(
        choose_kernels(world.device, dtype, config.training.workspace_mib),
        experts_compiler=config.compile.backend * ("model" in compiled),
        loss_compiler=config.compile.backend * ("loss" in compiled),
    )
    experts = shape.moe_inter_dim, shape.swiglu_limit, shape.moe_bias
    sizes = Sizes(shape.dim, *experts, shape.vocab_size, shape.qk_width, shape.v_width)
    checker = functools.partial(Checker, sizes, world.device, dtype)
    for op in OPS:
        if op != "experts" or shape.moe_layers:
            names = _in_order_of_preference(op, config, shape, world.device, dtype)
            kernels = _first_that_passes(op, names, kernels, checker, world)
    return kernels


def _in_order_of_preference(
    op: str, config: Config, shape: Shape, device: torch.device, dtype: torch.dtype
) -> list[str]:
    names, forced = candidates(op, device, dtype), getattr(config.kernels, op, "auto")
    if forced == "triton" and (obstacle := triton_obstacle(device)):
        raise UserError(f'kernels.{op} = "triton" cannot be used: {obstacle}. Set it to "auto".')
    quantised = recipes(config.model.converters, config.quantize)[1]
    if op == "experts" and (quantised or adapts_experts(config.lora, shape)):
        if forced == "triton":
            raise UserError(
                'kernels.experts = "triton" has no LoRA and no 8-bit experts. Set it to "auto".'
            )
        if names[0] == "triton":
            log.warning(
                "LoRA and 8-bit experts use grouped_mm, which waits for the host on this card."
            )
        return ["grouped_mm"]
    if (
        forced == "auto"
        and op == "loss"
        and config.compile.enable
        and "loss" in config.compile.components
    ):
        forced = "torch"
    return names if forced == "auto" else list(dict.fromkeys([forced, *names]))


def _first_that_passes(
    op: str, names: list[str], kernels: Kernels, checker: Callable[[], Checker], world: World
) -> Kernels:
    for name, following in zip(names, [*names[1:], None], strict=True):
        change: dict[str, Any] = {op: name}
        kernels = dataclasses.replace(kernels, **change)
        # On a CPU, PyTorch's paths are the very ones that the tests run.
        if name == "reference" or (world.device.type != "cuda" and name != "triton"):
            break
        obstacle = triton_obstacle(world.device) if name == "triton" else None
        # Every rank hears of every failure, so that all of them fall back together.
        problems = world.gather(obstacle or checker().problem(op, kernels))
        if not any(problems):
            break
        rank = next(rank for rank, problem in enumerate(problems) if problem)
        failure = f"The {name} kernel for {op} fails on rank {rank}: {problems[rank]}."
        if following is None:
            raise UserError(
                f"{failure} This job has no other. Please report `titanlite doctor`'s table."
            )
        log.warning("%s All ranks fall back to %s, which may be slower.", failure, following)
    return kernels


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
