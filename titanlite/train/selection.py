"""Chooses each op's implementation, and on a GPU proves it against its reference before step 1."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.converters import recipes
from titanlite.nn.lora import adapts_experts
from titanlite.nn.shape import Shape
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.choices import OPS, REFERENCES, candidates, triton_obstacle
from titanlite.ops.devices import Capability, capability_of
from titanlite.ops.kernels import Kernels, choose_kernels, grouped_mm_is_native
from titanlite.ops.quantize import native_recipes
from titanlite.parallel.world import World
from titanlite.train.device import device_name

log = logging.getLogger(__name__)


def preferred_kernels(
    config: Config, shape: Shape, capability: Capability | None, dtype: torch.dtype
) -> Kernels:
    """What a job runs on such a card, or with no `capability` on a CPU, if every check passes."""
    device = torch.device("cpu" if capability is None else "cuda")
    compiled = config.compile.components if config.compile.enable else []
    first: dict[str, Any] = {
        op: _in_order_of_preference(op, config, shape, capability, dtype)[0] for op in _ops(shape)
    }
    return dataclasses.replace(
        choose_kernels(device, dtype, config.training.workspace_mib),
        experts_compiler=config.compile.backend if "model" in compiled else "",
        loss_compiler=config.compile.backend if "loss" in compiled else "",
        **first,
    )


def select_kernels(config: Config, shape: Shape, world: World, dtype: torch.dtype) -> Kernels:
    _check_formats(config, world, dtype)
    capability = capability_of(world.device)
    kernels = preferred_kernels(config, shape, capability, dtype)
    experts = shape.moe_inter_dim, shape.swiglu_limit, shape.moe_bias
    sizes = Sizes(shape.dim, *experts, shape.vocab_size, shape.qk_width, shape.v_width)
    checker = functools.partial(Checker, sizes, world.device, dtype)
    for op in _ops(shape):
        if getattr(config.kernels, op) == "triton" and (obstacle := triton_obstacle(world.device)):
            raise UserError(
                f'kernels.{op} = "triton" cannot be used: {obstacle}. Set it to "auto".'
            )
        names = _in_order_of_preference(op, config, shape, capability, dtype)
        kernels = _first_that_passes(op, list(_attempts(op, names, kernels)), checker, world)
    if capability is not None:
        _warn_of_slow_kernels(kernels, config, shape, capability, dtype)
    return kernels


def compiled_parts(config: Config, kernels: Kernels) -> list[str]:
    """Those of `compile.components` that are in effect. Only PyTorch's loss can be compiled."""
    in_effect = {
        "model": config.compile.enable and "model" in config.compile.components,
        "loss": kernels.loss == "torch" and kernels.loss_compiler,
    }
    return [part for part, is_compiled in in_effect.items() if is_compiled]


def _ops(shape: Shape) -> list[str]:
    return [op for op in OPS if op != "experts" or shape.moe_layers]


def _in_order_of_preference(
    op: str, config: Config, shape: Shape, capability: Capability | None, dtype: torch.dtype
) -> list[str]:
    names, forced = candidates(op, capability, dtype), getattr(config.kernels, op)
    quantised = recipes(config.model.converters, config.quantize)[1]
    if op == "experts" and (quantised or adapts_experts(config.lora, shape)):
        if forced not in ("auto", "grouped_mm"):
            raise UserError(
                f'kernels.experts = "{forced}" has no LoRA and no 8-bit experts. Set it to "auto".'
            )
        return ["grouped_mm"]
    loss_is_compiled = config.compile.enable and "loss" in config.compile.components
    if forced == "auto" and op == "loss" and loss_is_compiled:
        forced = "torch"
    return names if forced == "auto" else list(dict.fromkeys([forced, *names]))


def _attempts(op: str, names: list[str], kernels: Kernels) -> Iterator[tuple[str, Kernels]]:
    """What to try in turn, by name. PyTorch's kernels are tried compiled, and then as they are."""
    for name in names:
        change: dict[str, Any] = {op: name}
        if name in ("grouped_mm", "torch") and getattr(kernels, f"{op}_compiler"):
            yield f"compiled {name}", dataclasses.replace(kernels, **change)
            change[f"{op}_compiler"] = ""
        yield name, dataclasses.replace(kernels, **change)


def _first_that_passes(
    op: str, attempts: list[tuple[str, Kernels]], checker: Callable[[], Checker], world: World
) -> Kernels:
    for index, (name, kernels) in enumerate(attempts):
        # On a CPU, PyTorch's paths are the very ones that the tests run.
        if name == "reference" or (world.device.type != "cuda" and name != "triton"):
            return kernels
        obstacle = triton_obstacle(world.device) if name == "triton" else None
        # Every rank hears of every failure, so that all of them fall back together.
        problems = world.gather(obstacle or checker().problem(op, kernels))
        if not any(problems):
            return kernels
        rank = next(rank for rank, problem in enumerate(problems) if problem)
        failure = f"The {name} kernel for {op} fails on rank {rank}: {problems[rank]}."
        for following, _ in attempts[index + 1 : index + 2]:
            log.warning("%s All ranks fall back to %s, which may be slower.", failure, following)
    remedy = f'kernels.{op} = "{REFERENCES[op]}" goes on with plain PyTorch, many times slower.'
    if op == "experts" and all(name != "triton" for name, _ in attempts):
        remedy = "There are others if lora.targets and model.converters leave the experts out."
    raise UserError(
        f"{failure}\nThis job has no other fast one. Please report `titanlite doctor`'s table. "
        f"{remedy}"
    )


def _warn_of_slow_kernels(
    kernels: Kernels, config: Config, shape: Shape, capability: Capability, dtype: torch.dtype
) -> None:
    if kernels.attention == "matmul" and config.kernels.attention == "auto":
        log.warning("Flash attention has no float32, so attention runs as plain matmuls, slowly.")
    uses_grouped_mm = shape.moe_layers and kernels.experts == "grouped_mm"
    if uses_grouped_mm and not grouped_mm_is_native(capability, dtype):
        log.warning(
            "The experts use grouped_mm, which waits for the host on this card and in this dtype. "
            "The Triton kernels do not, but they have no LoRA and no 8-bit experts."
        )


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
