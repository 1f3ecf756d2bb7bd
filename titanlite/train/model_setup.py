"""The one ordered list of what is done to the plain model, from outside, before it trains."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from titanlite import plugins
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.metrics.exact_stats import keep_language_losses
from titanlite.metrics.probes import attach_probes
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder, LossInputs, meta_decoder
from titanlite.nn.router import Balancing
from titanlite.parallel import recompute_rules
from titanlite.parallel.casting import Casting, cast_during, cast_whole_model
from titanlite.parallel.collectives import Group
from titanlite.parallel.context_parallel import apply_context_parallel, balance_whole_rows
from titanlite.parallel.expert_parallel import GatheringDispatcher, link_layers, split_experts
from titanlite.parallel.experts.lanes import Place
from titanlite.parallel.fsdp import SharedChunks, apply_fsdp
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.parallel.local_weights import LocalWeights
from titanlite.parallel.mesh import World
from titanlite.parallel.pair_dispatch import ALONE, apply_pair_dispatch
from titanlite.parallel.pipeline import balance, split_stages
from titanlite.parallel.side_by_side import gather_side_by_side
from titanlite.parallel.tensor_parallel import apply_tensor_parallel
from titanlite.train import trained
from titanlite.train.dispatch_policy import CapacityPolicy, DispatchPolicy, PlainPolicy
from titanlite.train.invariance import seed_each_block
from titanlite.train.job import Job
from titanlite.train.kernels import why_gradients_are_wide
from titanlite.transforms.compile import BlockCompiler
from titanlite.transforms.lora import add_adapters
from titanlite.transforms.quantize import convert
from titanlite.transforms.recompute import apply_recompute

log = logging.getLogger(__name__)


@dataclass
class RankModel:
    """A model on the meta device, on its way to being this rank's part of the job."""

    job: Job
    world: World
    model: Decoder
    """This rank's modules, under their names in the whole model."""
    stages: dict[int, Decoder] = field(default_factory=dict)
    """This rank's pipeline stages, which share those modules. With no pipeline it is the model."""
    trained_names: list[str] = field(default_factory=list)
    """The names of the trained parameters, on all stages."""
    compiler: BlockCompiler | None = None
    local_weights: LocalWeights = field(default_factory=LocalWeights)
    exact_sums: GradientSums | None = None
    """It is set under `debug.layout_invariant`."""
    dispatch: DispatchPolicy = field(default_factory=PlainPolicy)


def add_loss_terms(part: RankModel) -> None:
    config = part.job.config
    for router in part.model.routers.values():
        router.backend = part.job.kernels.experts
        router.balancing = Balancing(
            bias_update_rate=config.moe.bias_update_rate or 0.0,
            aux_loss_coeff=config.moe.aux_loss_coeff or 0.0,
            z_loss_coeff=config.moe.z_loss_coeff,
            forced=config.debug.moe_force_load_balance,
        )
    part.model.output.z_loss_coeff = config.training.z_loss_coeff
    part.model.output.mtp_loss_coeff = config.training.mtp_loss_coeff
    part.model.output.extra_losses = [
        functools.partial(_call_loss, name, config) for name in config.training.extra_losses
    ]


def _call_loss(name: str, config: Config, inputs: LossInputs, context: ForwardContext) -> None:
    if plugins.LOSSES[name].add(inputs, context, config) is not None:
        raise UserError(
            f"the loss {name!r} returns a value, which is not minimised. Pass it to context.add_loss."
        )


def cast(part: RankModel) -> None:
    """Weights that LoRA freezes need no master copy."""
    config = part.job.config
    master = getattr(torch, config.training.dtype)
    part.model.cast_parameters(part.job.target.dtype if config.lora.rank else master)


def quantize(part: RankModel) -> None:
    config = part.job.config
    if config.model.converters:
        emulate = config.quantize.emulate or not part.job.target.is_gpu
        for line in convert(part.model, config.model.converters, config.quantize, emulate):
            log.info(line)


def lora(part: RankModel) -> None:
    config = part.job.config
    if config.lora.rank:
        add_adapters(part.model, config.lora, getattr(torch, config.training.dtype))


def freeze(part: RankModel) -> None:
    trained.freeze(part.model, part.job.config)


def pipeline_split(part: RankModel) -> None:
    job, model = part.job, part.model
    part.trained_names = [name for name, p in model.named_parameters() if p.requires_grad]
    part.stages = {0: model}
    if job.layout.pipeline > 1:
        cuts = pipeline_cuts(job)
        log.info("Layers in each pipeline stage: %s", ", ".join(str(len(cut)) for cut in cuts))
        part.stages = split_stages(model, cuts, job.layout, part.world.pipeline_rank)


def pipeline_cuts(job: Job) -> list[range]:
    last = job.in_phase(job.phases[-1])  # So every launch of a run has the same cuts.
    tokens = last.batching.microbatch * last.seq_len // job.layout.sequence
    return balance(job.cost, tokens, job.layout.stages)


def tensor_parallel(part: RankModel) -> None:
    if (mesh := part.world.tensor_mesh) is not None:
        overlaps = apply_tensor_parallel(part.model, mesh, part.job.config.debug.layout_invariant)
        if waiting := overlaps.count(False):
            log.info(
                f"Tensor parallelism waits for its collectives in {waiting} of {len(overlaps)} parts. "
                "8 bits, LoRA, plug-ins and debug.layout_invariant keep them from overlapping."
            )


def context_parallel(part: RankModel) -> None:
    if (mesh := part.world.context_mesh) is not None:
        apply_context_parallel(part.model, Group.of(mesh))
    if (mesh := part.world.sequence_mesh) is not None:
        balance_whole_rows(part.model, Group.of(mesh))


def expert_parallel(part: RankModel) -> None:
    job, world, config = part.job, part.world, part.job.config
    if (mesh := world.expert_mesh) is None:
        return
    split_experts(part.model, mesh)
    if job.kernels.experts == "reference":
        for layer in part.model.routers:
            part.model.blocks[layer].moe.dispatcher = GatheringDispatcher(Group.of(mesh))
    elif not config.debug.layout_invariant:
        place = Place(job.routes, mesh.get_group(), world.expert_hops, world.device)
        recompute = config.activation_checkpoint
        stages = [link_layers(stage, place, recompute) for stage in part.stages.values()]
        is_first = world.rank % world.stage_ranks == 0
        part.dispatch = CapacityPolicy(
            place, stages, job.model.moe_layers, _is_exact(job), is_first
        )


def _is_exact(job: Job) -> bool:
    return job.config.parallelism.expert_dispatch == "exact" and job.layout.expert > 1


def invariant_sums(part: RankModel) -> None:
    """Leave no sum whose order depends on the layout."""
    job, world, config = part.job, part.world, part.job.config
    if not config.debug.layout_invariant:
        return
    part.exact_sums = GradientSums(
        world, part.trained_names, gradient_terms(job), job.kernels.update
    )
    group = ALONE if world.expert_mesh is None else Group.of(world.expert_mesh)
    capacity_factor = config.parallelism.expert_capacity_factor
    dispatchers = apply_pair_dispatch(part.model, group, capacity_factor, part.exact_sums)
    part.dispatch = PlainPolicy(dispatchers, _is_exact(job))
    keep_language_losses(part.model)


def gradient_terms(job: Job) -> int:
    return job.batching.rows // job.batching.microbatch * job.layout.sequence


def recompute(part: RankModel) -> None:
    config = part.job.config.activation_checkpoint
    apply_recompute(part.model, config, recompute_rules.is_routing, recompute_rules.is_transfer)


def probes(part: RankModel) -> None:
    if part.job.config.metrics.layer_stats_freq:
        attach_probes(part.model, part.job.target.is_gpu)


def compile_blocks(part: RankModel) -> None:
    job, world, config = part.job, part.world, part.job.config
    if config.compile.enable and "model" in config.compile.components:
        patience_s = config.comm.init_timeout_seconds
        peers_fail_too = functools.partial(world.whole_stage_reaches, "eager", patience_s)
        part.compiler = BlockCompiler(
            config.compile.backend, job.compile_is_optional, world.rank, peers_fail_too
        )
        part.compiler.apply(part.model)


def local_weights(part: RankModel) -> None:
    part.local_weights.apply(part.model)


def take_gradients(part: RankModel) -> None:
    if part.exact_sums:
        part.exact_sums.watch(part.model)
        seed_each_block(part.model)


def time_blocks(part: RankModel) -> None:
    if part.job.layout.ranks > 1:
        part.world.stopwatch.attach(part.model, rows_are_split=part.job.layout.sequence > 1)


def fsdp(part: RankModel) -> None:
    job, world = part.job, part.world
    if job.layout.ranks > 1 or _shards_everything(job):
        reshard, with_experts = not job.keeps_gathered, not _has_whole_experts(job)
        for stage in part.stages.values():
            apply_fsdp(stage, world, job.target.dtype, reshard, job.offloads, with_experts)
        # Whether one matmul can serve several weights depends on how they are sharded.
        if not job.config.debug.layout_invariant:
            for block in part.model.blocks.values():
                gather_side_by_side(block)


def cast_unsharded(part: RankModel) -> None:
    """FSDP casts the weights that it shards. This casts the others."""
    job, model, dtype = part.job, part.model, part.job.target.dtype
    if _shards_everything(job) or all(weight.dtype == dtype for weight in model.parameters()):
        return
    # Kept copies raise the peak. With several microbatches, the gradients are in it as well.
    policy = job.config.parallelism.fsdp_reshard_after_forward
    frees = policy == "always" or (job.accumulates and not job.keeps_gathered)
    are_wide = (
        why_gradients_are_wide(job.config, job.target, job.layout, job.accumulates) is not None
    )
    casting = Casting(dtype, frees, widens_gradients=are_wide or job.kernels.update != "triton")
    if job.layout.ranks == 1:
        cast_whole_model(model, casting)
    elif _has_whole_experts(job):
        for block in model.blocks.values():
            if block.is_moe:
                cast_during(block, [block.moe.experts], casting)


def _has_whole_experts(job: Job) -> bool:
    """Whether no other rank holds a part of this rank's experts, so that they need no FSDP."""
    return job.layout.expert == job.layout.ranks and not _shards_everything(job)


def _shards_everything(job: Job) -> bool:
    """Whether FSDP has even the weights that one rank holds whole."""
    return job.offloads or job.config.debug.layout_invariant


Transform = Callable[[RankModel], None]

# Each one wraps those before it. So a compiled graph has the recomputation inside it, and FSDP's
# hooks outside.
TRANSFORMS: Sequence[Transform] = (
    add_loss_terms,
    cast,
    quantize,
    lora,
    freeze,
    pipeline_split,
    tensor_parallel,
    context_parallel,
    expert_parallel,
    invariant_sums,
    recompute,
    probes,
    compile_blocks,
    local_weights,
    time_blocks,
    take_gradients,
    cast_unsharded,
    fsdp,
)


def set_up_model(job: Job, world: World, transforms: Sequence[Transform]) -> RankModel:
    """Return this rank's part, with memory for its weights but no values in them yet."""
    part = RankModel(job, world, meta_decoder(job.model))
    with SharedChunks():
        for transform in transforms:
            transform(part)
    for stage in part.stages.values():
        stage.to_empty(device="cpu" if job.offloads else world.device)
    for module in part.model.modules():  # Buffers are never offloaded.
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(world.device))
    return part
