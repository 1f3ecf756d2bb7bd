"""The one place that orders what is done to a model.

Quantise, pipeline split, tensor, context, expert, recompute, compile, FSDP.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite.config.schema import Config
from titanlite.nn.context import Inputs
from titanlite.nn.converters import convert
from titanlite.nn.decoder import Decoder
from titanlite.ops.kernels import Kernels
from titanlite.parallel.collectives import Group
from titanlite.parallel.compile import BlockCompiler
from titanlite.parallel.context import apply_context_parallel, balance_whole_rows
from titanlite.parallel.expert import apply_expert_parallel
from titanlite.parallel.fsdp import apply_fsdp, reshard
from titanlite.parallel.layout import plan_batching
from titanlite.parallel.pipeline import Pipeline, balance, split_stages
from titanlite.parallel.recompute import apply_recompute, recomputed_layers
from titanlite.parallel.shards import unwrap_shards
from titanlite.parallel.tensor import apply_tensor_parallel, sum_whole_gradients
from titanlite.parallel.world import World

log = logging.getLogger(__name__)


class Rehearsal(NamedTuple):
    """How `titanlite plan` takes a GPU's path on fake CPU tensors."""

    kernels: Kernels
    wrap: Callable[[Callable[..., Any], bool], Callable[..., Any]]
    """Wraps a block's work, inside FSDP's hooks. It is told whether the block is recomputed."""


@dataclass(frozen=True)
class Runner:
    """Runs microbatches through this rank's part of the model. Losses are this rank's share."""

    stages: list[Decoder]
    world: World
    pipeline: Pipeline | None
    compiler: BlockCompiler

    def train(self, microbatches: Sequence[Inputs]) -> Tensor:
        """Leave the reduced gradients on the parameters."""
        total = (
            self.pipeline.train(microbatches) if self.pipeline else self._accumulate(microbatches)
        )
        for stage in self.stages:
            sum_whole_gradients(stage, self.world)
        return total

    def evaluate(self, inputs: Inputs) -> Tensor:
        return self.pipeline.evaluate(inputs) if self.pipeline else self.stages[0](*inputs)

    def reshard(self) -> None:
        for stage in self.stages:
            reshard(stage)

    def _accumulate(self, microbatches: Sequence[Inputs]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for inputs in microbatches:
            loss = self.stages[0](*inputs)
            loss.backward()
            total += loss.detach()
        return total


def apply(
    model: Decoder,
    config: Config,
    world: World,
    dtype: torch.dtype,
    offload: bool,
    rehearsal: Rehearsal | None = None,
    compile_is_optional: bool = False,
) -> Runner:
    """Change a model on the meta device, in place, into this rank's part, computing in `dtype`."""
    layout, seq_len = world.layout, config.training.seq_len
    if config.model.converters:
        on_cpu = (
            rehearsal.kernels.attention == "cpu_flash" if rehearsal else world.device.type == "cpu"
        )
        emulate = config.quantize.emulate or on_cpu
        for line in convert(model, config.model.converters, config.quantize, emulate):
            log.info(line)
    compiler = BlockCompiler(config, world, compile_is_optional)
    if layout.pipeline == 1:
        _apply_to_stage(model, config, world, dtype, offload, compiler, rehearsal)
        return Runner([model], world, None, compiler)

    batching = plan_batching(config, layout)
    cuts = balance(
        model.shape, seq_len, batching.microbatch * seq_len // layout.sequence, layout.stages
    )
    log.info("Layers in each pipeline stage: %s", ", ".join(str(len(cut)) for cut in cuts))
    stages = split_stages(model, cuts, layout, world.pipeline_rank)
    for stage in stages.values():
        _apply_to_stage(stage, config, world, dtype, offload, compiler, rehearsal)
    pipeline = Pipeline(stages, world, batching, seq_len, dtype)
    return Runner(list(stages.values()), world, pipeline, compiler)


def _apply_to_stage(
    model: Decoder,
    config: Config,
    world: World,
    dtype: torch.dtype,
    offload: bool,
    compiler: BlockCompiler,
    rehearsal: Rehearsal | None,
) -> None:
    recomputed = recomputed_layers(model, config.activation_checkpoint)
    if world.tensor_mesh is not None:
        apply_tensor_parallel(model, world.tensor_mesh)
    if world.context_mesh is not None:
        apply_context_parallel(model, Group.of(world.context_mesh))
    if world.sequence_mesh is not None:
        balance_whole_rows(model, Group.of(world.sequence_mesh))
    if world.expert_mesh is not None:
        apply_expert_parallel(model, world.expert_mesh, config.parallelism.expert_capacity_factor)
    apply_recompute(model, config.activation_checkpoint)
    if config.compile.enable and "model" in config.compile.components:
        compiler.apply(model)
    for layer, block in model.blocks.items():
        unwrap_shards(block)
        if rehearsal:
            block.run = rehearsal.wrap(block.run, layer in recomputed)
    if world.layout.ranks > 1:
        world.stopwatch.attach(model, rows_are_split=world.layout.sequence > 1)
    # FSDP also does the casting and offloading. With none of the three, it would only copy.
    if world.layout.ranks > 1 or offload or any(p.dtype != dtype for p in model.parameters()):
        # A pipeline would gather its weights again for every microbatch.
        policy = config.parallelism.fsdp_reshard_after_forward
        free = policy == "always" or (policy == "default" and world.layout.pipeline == 1)
        apply_fsdp(model, world, dtype, free, offload)
