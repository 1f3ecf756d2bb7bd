"""A model that is ready to train, and all else that a step reads or changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from titanlite.checkpoint.stateful import Stateful
from titanlite.metrics.device_stats import StatsCollector
from titanlite.metrics.exact_stats import ExactStatsCollector
from titanlite.metrics.layer_watch import LayerWatch
from titanlite.metrics.weight_norms import WeightNorms
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.nn.part_checks import BufferGuard
from titanlite.optim.optimizer import Optimizer
from titanlite.optim.qk_clip import QkClip
from titanlite.optim.skip_policy import SkipPolicy
from titanlite.parallel.mesh import World
from titanlite.parallel.pipeline import Pipeline
from titanlite.parallel.runner import Runner
from titanlite.parallel.shards import locate
from titanlite.train.batch_load import BatchLoad
from titanlite.train.callbacks import Callbacks
from titanlite.train.dispatch_policy import CapacityPolicy, DispatchPolicy
from titanlite.train.job import Job
from titanlite.train.kernel_choice import with_chosen_kernels
from titanlite.train.model_setup import TRANSFORMS, RankModel, gradient_terms, set_up_model
from titanlite.train.phases import Phase
from titanlite.transforms.compile import BlockCompiler


@dataclass(frozen=True)
class TrainState:
    job: Job
    world: World
    model: Decoder
    """This rank's modules, under their names in the whole model."""
    runner: Runner
    compiler: BlockCompiler | None
    buffers: BufferGuard
    optimizer: Optimizer
    qk_clip: QkClip | None
    batch_load: BatchLoad
    collector: StatsCollector
    watch: LayerWatch
    weight_norms: WeightNorms
    skip_policy: SkipPolicy
    dispatch: DispatchPolicy
    callbacks: Callbacks

    @property
    def saved_parts(self) -> list[Stateful]:
        """Those whose state a checkpoint holds, besides the model and the callbacks."""
        return [self.optimizer, self.skip_policy, self.dispatch, self.batch_load, self.watch]


def build_state(
    job: Job,
    world: World,
    initialise: Callable[[str], bool] = lambda name: True,
    load: Callable[[Decoder], None] = lambda model: None,
    earlier_kernels: Mapping[str, Any] | None = None,
) -> TrainState:
    """Choose the job's kernels, and build its model. `load` fills what `initialise` does not pick.

    The model is built on the meta device and sharded, so no rank ever holds all of it.
    """
    job = with_chosen_kernels(job, world, earlier_kernels)
    part = set_up_model(job, world, TRANSFORMS)
    initialize(part.model, job.config.debug.seed, world.device, locate, initialise)
    load(part.model)
    return state_of(part)  # An optimizer may copy the weights, so they come first.


def enter_phase(state: TrainState, phase: Phase) -> TrainState:
    """Tell the parts that depend on a step's size. They end up as a resumed run would build them."""
    job, runner = state.job.in_phase(phase), state.runner
    if runner.pipeline:
        runner.pipeline.set_shapes(job.batching, job.seq_len)
    if runner.exact_sums:
        runner.exact_sums.terms = gradient_terms(job)
    if isinstance(state.dispatch, CapacityPolicy):
        state.dispatch.take_routes(job.routes)
    return replace(state, job=job)


def state_of(part: RankModel) -> TrainState:
    job, world, config = part.job, part.world, part.job.config
    pipeline = None
    if job.layout.pipeline > 1:
        pipeline = Pipeline(
            part.stages, world, job.batching, job.seq_len, job.target.dtype, job.offloads
        )
    names, sums = part.trained_names, part.exact_sums
    collector = (
        ExactStatsCollector(part.model, names, world, sums)
        if sums
        else StatsCollector(part.model, names, world, config.debug.deterministic)
    )
    return TrainState(
        job=job,
        world=world,
        model=part.model,
        runner=Runner(
            list(part.stages.values()),
            world,
            pipeline,
            part.local_weights,
            job.keeps_gathered,
            "gradients" in job.keeps,
            job.offloads,
            sums,
        ),
        compiler=part.compiler,
        buffers=BufferGuard(part.model),
        optimizer=Optimizer(
            part.model, config, world, "torch" if job.offloads else job.kernels.update
        ),
        qk_clip=QkClip(part.model, world, limit) if (limit := config.optimizer.qk_clip) else None,
        batch_load=BatchLoad(part.model, world.device, config.moe.aux_loss_scope != "sequence"),
        collector=collector,
        watch=LayerWatch(config.metrics.layer_stats_freq, job.model.dim),
        weight_norms=WeightNorms(part.model, names, world),
        skip_policy=SkipPolicy(config.training),
        dispatch=part.dispatch,
        callbacks=Callbacks(config, part.model, world.rank),
    )
