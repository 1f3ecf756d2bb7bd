"""Chooses each op's implementation, and on a GPU proves it against its reference before step 1."""

import dataclasses
import logging
from typing import Any

import torch

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.shape import Shape
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.choices import OPS, candidates, triton_obstacle
from titanlite.ops.kernels import Kernels, choose_kernels
from titanlite.parallel.world import World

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

    def problem(op: str, name: str) -> str | None:
        if name == "triton" and (obstacle := triton_obstacle(device)):
            return obstacle
        change: dict[str, Any] = {op: name}
        return Checker(sizes, device, dtype).problem(op, dataclasses.replace(kernels, **change))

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
        if forced != "auto" or (op == "loss" and "loss" in compiled):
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
    return dataclasses.replace(
        kernels,
        **chosen,
        experts_compiler=config.compile.backend * ("model" in compiled),
        loss_compiler=config.compile.backend * ("loss" in compiled),
    )
