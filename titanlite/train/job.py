"""A job, resolved once: its config with no default left open, and all that follows from it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from titanlite import plugins
from titanlite.checkpoint import store
from titanlite.config import keys
from titanlite.config.schema import AUTO_FAMILY, Config
from titanlite.data.timeline import Past
from titanlite.errors import UserError
from titanlite.metrics.records import run_folder
from titanlite.models import resolve
from titanlite.models.family import Family
from titanlite.nn.config import ModelConfig
from titanlite.nn.cost import Cost, cost
from titanlite.ops.backends import Kernels, Target
from titanlite.ops.devices import Capability
from titanlite.parallel.experts.sizes import Routes, routes_of
from titanlite.parallel.layout import Batching, Layout, plan_layout
from titanlite.train.kernels import preferred_kernels
from titanlite.train.phases import Phase, resolve_phases
from titanlite.train.trained import TrainedSizes, check_trained, trained_sizes

DEFAULT_BALANCING = 1e-3
NEW_RUN = Past()


@dataclass(frozen=True)
class Job:
    requested: Config
    """The config as the user gave it."""
    config: Config
    """The config, with every automatic default resolved."""
    family: Family
    model: ModelConfig
    cost: Cost
    """At `training.seq_len`."""
    layout: Layout
    past: Past | None
    """The steps behind it. It is None while a run is known to go on, but not from where."""
    phases: tuple[Phase, ...]
    """Those that are left."""
    phase: Phase
    """The one that `batching` and `seq_len` are of: the first, or else that of `in_phase`."""
    batchings: Mapping[Phase, Batching]
    target: Target
    kernels: Kernels
    """The preferred ones, until start-up has checked them on the device."""
    kernel_times: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    """For each op that start-up chose by timing, its backends' milliseconds."""
    keeps: tuple[str, ...] = ()
    """Those of `could_keep` that the plan has found room for."""

    @property
    def batching(self) -> Batching:
        return self.batchings[self.phase]

    @property
    def seq_len(self) -> int:
        return self.phase.stretch.seq_len

    @property
    def last_step(self) -> int:
        """That of this launch."""
        steps = self.config.training.steps
        return min(steps, self.config.job.stop_step or steps)

    @property
    def accumulates(self) -> bool:
        """Whether any phase's steps have several microbatches."""
        return any(batching.accumulation > 1 for batching in self.batchings.values())

    @functools.cached_property
    def trained(self) -> TrainedSizes:
        return trained_sizes(self.model, self.config)

    @property
    def compile_is_optional(self) -> bool:
        return self.requested.compile.enable is None

    @property
    def offloads(self) -> bool:
        return self.config.training.enable_cpu_offload and self.target.is_gpu

    @property
    def could_keep(self) -> tuple[str, ...]:
        """What could stay on the card from one microbatch to the next, the smaller first.

        Kept weights are gathered once a step, and kept gradients are reduced once. Weights that one
        rank holds whole are then cast once a microbatch, and not again for its backward.
        """
        parallelism, layout = self.config.parallelism, self.layout
        policy = parallelism.fsdp_reshard_after_forward
        if not (self.target.is_gpu and self.accumulates and layout.pipeline == 1):
            return ()
        if policy == "always" or self.offloads:
            return ()
        weights = ("weights",) if policy == "default" else ()
        # Reducing once changes the order of additions, which must not depend on the card's memory.
        if layout.ranks == 1 or self.config.debug.deterministic:
            return weights
        return *weights, "gradients"

    @property
    def keeps_gathered(self) -> bool:
        """A pipeline that freed its weights would gather them again for every microbatch."""
        policy = self.config.parallelism.fsdp_reshard_after_forward
        by_default = self.layout.pipeline > 1 or "weights" in self.keeps
        return policy == "never" or (policy == "default" and by_default)

    @property
    def routes(self) -> Routes:
        """Only a job with expert parallelism has them."""
        layout, factor = self.layout, self.config.parallelism.expert_capacity_factor
        tokens = self.batching.microbatch * self.seq_len // layout.sequence
        return routes_of(self.model, layout.expert, layout.expert_nodes, tokens, factor)

    def updated(
        self,
        settings: Mapping[str, Any] | None = None,
        *,
        layout: Layout | None = None,
        compiled: bool | None = None,
        past: Past | None = None,
    ) -> "Job":
        """Return the job with other `settings` of the same model and row length, or laid out anew.

        `compiled` decides an unset `compile.enable`.
        """
        job = _complete(
            keys.updated(self.requested, settings or {}),
            self.family,
            self.model,
            self.cost,
            layout or self.layout,
            past or self.past,
            self.target.capability,
            bool(self.config.compile.enable) if compiled is None else compiled,
        ).keeping(self.keeps)
        same = (each for each in job.phases if each.number == self.phase.number and not past)
        return job.in_phase(next(same, job.phase))

    def in_phase(self, phase: Phase) -> "Job":
        return dataclasses.replace(self, phase=phase)

    def keeping(self, keeps: Sequence[str]) -> "Job":
        return dataclasses.replace(self, keeps=tuple(keeps))

    def with_kernels(self, kernels: Kernels) -> "Job":
        return dataclasses.replace(self, kernels=kernels)


def resolve_job(
    config: Config,
    ranks: int | Layout,
    capability: Capability | None,
    past: Past | None = NEW_RUN,
) -> Job:
    """Refuse a job that cannot run on that many such cards. An unset `compile.enable` is left off.

    A layout in place of `ranks` overrides the config's.
    """
    try:
        family, model = resolve(config, allow_unbuilt=continues_a_run(config))
    except UserError as error:
        raise UserError(f"{error}{plugins.advice(run_folder(config) / 'run.json')}") from None
    check_trained(model, config)
    layout = ranks if isinstance(ranks, Layout) else plan_layout(config, model, ranks)
    model_cost = cost(model, config.training.seq_len)
    return _complete(config, family, model, model_cost, layout, past, capability, compiled=False)


def checkpoint_folder(config: Config) -> Path:
    return run_folder(config) / Path(config.checkpoint.folder).expanduser()


def continues_a_run(config: Config) -> bool:
    return bool(config.checkpoint.initial_load_path or store.saved_steps(checkpoint_folder(config)))


def _complete(
    requested: Config,
    family: Family,
    model: ModelConfig,
    model_cost: Cost,
    layout: Layout,
    past: Past | None,
    capability: Capability | None,
    compiled: bool,
) -> Job:
    if per_node := requested.parallelism.ranks_per_node:
        layout = layout.on_nodes_of(per_node)
    elif requested.debug.deterministic or requested.debug.layout_invariant:
        layout = layout.on_nodes_of(1)  # Two hops add in an order that would depend on the nodes.
    rows = requested.training.global_batch_size
    rows = requested.training.local_batch_size * layout.data if rows == -1 else rows
    phases, in_steps = resolve_phases(requested, rows, past)
    batchings = {phase: phase.batching(requested, layout) for phase in phases}
    dtype = _compute_dtype(requested, capability)
    defaults: dict[str, Any] = {
        **in_steps,
        "training.global_batch_size": rows,
        "training.mixed_precision_param": dtype,
    }
    if requested.model.name.lower() == AUTO_FAMILY:
        defaults["model.name"] = family.name
    if requested.debug.layout_invariant:
        defaults["compile.enable"] = False
    elif requested.compile.enable is None:
        defaults["compile.enable"] = compiled
    if requested.validation.dataset is None:
        is_held_out = requested.training.holdout and not requested.validation.dataset_path
        has_others = requested.validation.sets or requested.validation.tasks
        otherwise = None if has_others else "c4_validation"
        defaults["validation.dataset"] = "holdout" if is_held_out else otherwise
    if model.moe_layers:
        defaults |= _balancing(requested, family.has_balancing_bias(model))
    config, target = keys.updated(requested, defaults), Target(capability, getattr(torch, dtype))
    accumulates = any(batching.accumulation > 1 for batching in batchings.values())
    return Job(
        requested=requested,
        config=config,
        family=family,
        model=model,
        cost=model_cost,
        layout=layout,
        past=past,
        phases=tuple(phases),
        phase=phases[0],
        batchings=batchings,
        target=target,
        kernels=preferred_kernels(config, model, target, layout, accumulates),
    )


def _compute_dtype(config: Config, capability: Capability | None) -> str:
    # Many CPUs have no bf16 instructions, and run it up to 100 times slower than fp32. Nor have
    # the cards before sm_80, on which PyTorch refuses some of its matmuls.
    is_old_card = capability is not None and capability < (8, 0)
    default = config.training.dtype if capability is None or is_old_card else "bfloat16"
    dtype = config.training.mixed_precision_param or default
    if is_old_card and dtype == "bfloat16":
        raise UserError(
            "this card has no bfloat16. Remove training.dtype and training.mixed_precision_param."
        )
    return dtype


def _balancing(config: Config, by_bias: bool) -> dict[str, float]:
    """By default a model balances its load in the way that its Hugging Face class can hold."""
    amount = 0.0 if config.lora.rank else DEFAULT_BALANCING  # A frozen router is left as it is.
    defaults = {
        "bias_update_rate": amount if by_bias else 0.0,
        "aux_loss_coeff": 0.0 if by_bias else amount,
    }
    return {f"moe.{k}": v for k, v in defaults.items() if getattr(config.moe, k) is None}
