"""The one place that orders what is done to a model: quantise, experts, recompute, compile, FSDP."""

import logging

import torch

from titanlite.config.schema import Config
from titanlite.nn.converters import convert
from titanlite.nn.decoder import Decoder
from titanlite.parallel.compile import apply_compile
from titanlite.parallel.expert import apply_expert_parallel
from titanlite.parallel.fsdp import apply_fsdp
from titanlite.parallel.recompute import apply_recompute
from titanlite.parallel.shards import unwrap_shards
from titanlite.parallel.world import World

log = logging.getLogger(__name__)


def apply(model: Decoder, config: Config, world: World, dtype: torch.dtype, offload: bool) -> None:
    """Change a model on the meta device, in place, to compute in `dtype` on `world`."""
    if config.model.converters:
        emulate = config.quantize.emulate or world.device.type == "cpu"
        for line in convert(model, config.model.converters, config.quantize, emulate):
            log.info(line)
    if world.expert_mesh is not None:
        apply_expert_parallel(model, world.expert_mesh, config.parallelism.expert_capacity_factor)
    apply_recompute(model, config.activation_checkpoint)
    if config.compile.enable and "model" in config.compile.components:
        apply_compile(model, config.compile.backend)
    for block in model.blocks.values():
        unwrap_shards(block)
    if world.layout.ranks > 1:
        world.stopwatch.attach(model)
    # FSDP also does the casting and offloading. With none of the three, it would only copy.
    if world.layout.ranks > 1 or offload or any(p.dtype != dtype for p in model.parameters()):
        reshard = config.parallelism.fsdp_reshard_after_forward != "never"
        apply_fsdp(model, world, dtype, reshard, offload)
