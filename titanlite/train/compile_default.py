"""Whether a job is compiled when `compile.enable` is unset."""

import logging

import torch

from titanlite.config.schema import Config
from titanlite.ops.compiler import compile_obstacle, trial_failure
from titanlite.parallel.mesh import World

log = logging.getLogger(__name__)


def is_compiled(config: Config, world: World, resumed_setting: bool | None) -> bool:
    """Unset, a resumed run goes on as it was, and a new one is compiled on a GPU if it can be."""
    if config.debug.layout_invariant:
        return False
    if config.compile.enable is not None:
        return config.compile.enable
    on_gpu = world.device.type == "cuda"
    if on_gpu and resumed_setting is False:
        log.info("This run was not compiled, so it goes on eagerly. --compile.enable changes that.")
    if not (on_gpu if resumed_setting is None else resumed_setting):
        return False
    obstacles = world.gather(_obstacle(config, world.device))
    if failing := [rank for rank, obstacle in enumerate(obstacles) if obstacle]:
        where = f" on rank {failing[0]}" if len(failing) < len(obstacles) else ""
        log.warning(
            "This job runs eagerly, which is slower. torch.compile cannot be used%s: %s",
            where,
            obstacles[failing[0]],
        )
    return not failing


def _obstacle(config: Config, device: torch.device) -> str | None:
    backend = config.compile.backend
    return compile_obstacle(backend, device, "it") or trial_failure(backend, device)
