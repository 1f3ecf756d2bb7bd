"""From the traces of a job's ranks to what it needs of the hardware."""

import collections
import functools
import importlib.util
import logging
from dataclasses import dataclass, replace

import torch

from titanlite.config.schema import Config
from titanlite.errors import gist
from titanlite.ops.backends import ATTENTION_OPS, OPS, needs_triton
from titanlite.output import say_once
from titanlite.parallel.layout import Batching, Layout
from titanlite.plan.cards import Card
from titanlite.plan.counts import FLOPS, FLOPS_8, OVERLAPPED_TENSOR, Transfer
from titanlite.plan.meter import Usage
from titanlite.plan.overlap import Links, exposed_seconds
from titanlite.plan.trace import trace, with_rounds
from titanlite.runtime.device import GIB
from titanlite.torch_private import is_compile_error
from titanlite.train.graph_obstacle import graph_obstacle
from titanlite.train.job import Job, resolve_job
from titanlite.train.kernels import compiled_parts, ops_of, slow_delta_rule_warning
from titanlite.train.model_setup import pipeline_cuts

log = logging.getLogger(__name__)

FRAGMENTATION = 0.08
CUDA_GIB, NCCL_GIB = 1, 2
LEANER = 0.98  # A smaller difference between two plans is within their error.
REPLAY_LOAD = 2.5
"""The fullest rank's share of the tokens' experts over the mean, which young routers reach.
Layout-invariant dispatch has no bound on its memory, so it is planned for this."""
Traces = dict[object, dict[int, Usage]]
"""A job's traces so far. Phases that differ only in their number of microbatches share them."""


@dataclass(frozen=True)
class PhasePlan:
    number: int
    steps: int
    rows: int
    seq_len: int
    peak_tensor_bytes: int
    overlapped_seconds: float
    fits: bool


@dataclass(frozen=True)
class Plan:
    """Memory and traffic are in bytes, for one GPU. Its fields are the keys of `--json`.

    If the job has phases, the figures are of the one that needs most memory.
    """

    card: Card
    gpus: int
    layout: Layout
    batching: Batching
    seq_len: int
    parameters: int
    active_parameters: int
    compiled: list[str]
    kernels: dict[str, str]
    keeps: list[str]
    """What stays on the card between microbatches, because there is room."""
    worst_rank: int
    memory: dict[str, int]
    peak_tensor_bytes: int
    allowance_bytes: int
    graph_pool_bytes: int | None
    """With CUDA graphs, the part of the peak that their pool holds for good."""
    graph_obstacle: str | None
    """Why the job cannot have the CUDA graphs that it asks for."""
    fits: bool
    replay_peak_tensor_bytes: int | None
    """Under expert parallelism, the peak under any routing. If layout-invariant, at `REPLAY_LOAD`."""
    replay_fits: bool
    busiest_rank: int
    """The rank that computes most. FLOPs and traffic are its own."""
    flops_per_step: int
    update_flops: int
    """The optimizer's part of those."""
    sent_within_node: dict[str, int]
    sent_across_nodes: dict[str, int]
    step_seconds_lower_bound: float
    serial_seconds: float
    """Compute and all traffic one after another, at full rate."""
    exposed_seconds: dict[str, float]
    """For each kind of traffic, the time that no computation hides."""
    overlapped_seconds: float
    """Compute and the exposed traffic, or a link's whole load if that is more. Layouts are ranked
    by it."""
    checkpoint_bytes: int
    phases: tuple[PhasePlan, ...] = ()

    @property
    def always_fits(self) -> bool:
        return self.fits and self.replay_fits


def job_on(card: Card, config: Config, gpus: int | Layout) -> Job:
    """Resolve the job as start-up would on those cards, if each has a compiler."""
    job = resolve_job(config, gpus, card.capability)
    layout = job.layout.on_nodes_of(card.gpus_per_node)
    return job.updated(layout=layout, compiled=job.target.is_gpu)


def estimate(job: Job, card: Card) -> Plan:
    """Where compiling is optional, plan the job as eager if it then fits better, as start-up does."""
    if not (job.compile_is_optional and job.config.compile.enable):
        return _estimate(job, card)
    eager = functools.partial(_estimate, job.updated(compiled=False), card)
    try:
        plan = _estimate(job, card)
    except Exception as error:
        if not is_compile_error(error):
            raise
        log.warning("The job is planned as eager, since compiling it fails with %s.", gist(error))
        return eager()
    if plan.fits:
        return plan
    other = eager()
    return other if other.peak_tensor_bytes < LEANER * plan.peak_tensor_bytes else plan


def estimate_with_room_used(job: Job, card: Card) -> Plan:
    """Plan the job with as much kept between its microbatches as fits, as start-up does."""
    plan = estimate(job, card)
    job = job.updated(compiled=bool(plan.compiled))
    for count in range(1, len(job.could_keep) + 1):
        if not plan.always_fits:
            break
        fuller = _estimate(job.keeping(job.could_keep[:count]), card)
        if not fuller.always_fits:
            break
        plan = fuller
    return plan


def _estimate(job: Job, card: Card) -> Plan:
    traces: Traces = {}
    plans = [_estimate_phase(job.in_phase(phase), card, traces) for phase in job.phases]
    if len(plans) == 1:
        return plans[0]
    phases = [
        PhasePlan(
            number=phase.number,
            steps=phase.last_step - phase.first_step + 1,
            rows=plan.batching.rows,
            seq_len=plan.seq_len,
            peak_tensor_bytes=plan.peak_tensor_bytes,
            overlapped_seconds=plan.overlapped_seconds,
            fits=plan.always_fits,
        )
        for phase, plan in zip(job.phases, plans, strict=True)
    ]
    worst = max(
        plans, key=lambda plan: (not plan.fits, not plan.replay_fits, plan.peak_tensor_bytes)
    )
    return replace(worst, phases=tuple(phases))


def _estimate_phase(job: Job, card: Card, traces: Traces) -> Plan:
    job = _with_installed_kernels(job)
    layout, batching = job.layout, job.batching
    usages = _trace_ranks(job, traces)
    needed = functools.partial(_needed, job=job)
    worst = max(usages, key=lambda rank: needed(usages[rank]))
    peak, room = usages[worst].peak, card.memory_gib * GIB
    replay = None
    if layout.expert > 1:
        replay = max(_under_uneven_routing(job, usages, traces), key=needed)

    seconds = {rank: _compute_seconds(usage, card) for rank, usage in usages.items()}
    busiest = max(seconds, key=seconds.__getitem__)
    within, across = _traffic(usages[busiest], busiest, card)
    # A pipeline fills and drains once a round.
    bubble = (
        min(seconds.values())
        * (layout.pipeline - 1)
        * layout.pipeline
        / (layout.stages * batching.per_round)
    )
    links = within.total() / card.node_gb_s / 1e9, across.total() / card.network_gb_s / 1e9
    by_kind = {
        kind: Links(within[kind] / card.node_gb_s / 1e9, across[kind] / card.network_gb_s / 1e9)
        for kind in sorted(within + across)
    }
    exposed = exposed_seconds(job, card, by_kind, seconds[busiest])
    for sent in (within, across):
        sent["tensor"] += sent.pop(OVERLAPPED_TENSOR, 0)
    return Plan(
        card=card,
        gpus=layout.ranks,
        layout=layout,
        batching=batching,
        seq_len=job.seq_len,
        parameters=job.cost.parameters,
        active_parameters=job.cost.active_parameters,
        compiled=compiled_parts(job.config, job.kernels),
        kernels={op: getattr(job.kernels, op) for op in ops_of(job.model)},
        keeps=list(job.keeps),
        worst_rank=worst,
        memory=usages[worst].parts,
        peak_tensor_bytes=peak,
        allowance_bytes=needed(usages[worst]) - peak,
        graph_pool_bytes=peak - usages[worst].between_steps if _has_graphs(job) else None,
        graph_obstacle=graph_obstacle(job) if job.config.compile.cuda_graphs else None,
        fits=needed(usages[worst]) <= room,
        replay_peak_tensor_bytes=None if replay is None else replay.peak,
        replay_fits=replay is None or needed(replay) <= room,
        busiest_rank=busiest,
        flops_per_step=usages[busiest].work[FLOPS] + usages[busiest].work[FLOPS_8],
        update_flops=usages[busiest].update_flops,
        sent_within_node=dict(+within),
        sent_across_nodes=dict(+across),
        step_seconds_lower_bound=max(seconds[busiest], min(seconds.values()) + bubble, *links),
        serial_seconds=seconds[busiest] + bubble + sum(links),
        exposed_seconds=exposed,
        overlapped_seconds=max(seconds[busiest] + bubble + sum(exposed.values()), *links),
        checkpoint_bytes=_checkpoint_bytes(job, max(u.state_per_weight for u in usages.values())),
    )


def _with_installed_kernels(job: Job) -> Job:
    kernels = job.kernels
    if warning := slow_delta_rule_warning(job.config, job.model, job.target):
        say_once(f"note: {warning}")
    uses_triton = any(needs_triton(op, getattr(kernels, op)) for op in OPS)
    if uses_triton and not importlib.util.find_spec("triton"):
        log.warning("Triton is not installed, so PyTorch's kernels are planned. They need more.")
        kernels = replace(
            kernels, experts="grouped_mm", loss="torch", update="torch", delta_rule="torch"
        )
        for op in ATTENTION_OPS:
            kernels = kernels.using(op, "flash") if getattr(kernels, op) == "triton" else kernels
        return job.with_kernels(kernels)
    return job


def _trace_ranks(job: Job, traces: Traces) -> dict[int, Usage]:
    batching, factor = job.batching, job.config.parallelism.expert_capacity_factor
    rounds = batching.accumulation // batching.per_round
    key = batching.microbatch, batching.per_round, job.seq_len, rounds > 1, factor
    if key not in traces:
        traces[key] = {rank: trace(job, rank) for rank in _telling_ranks(job)}
    return {rank: with_rounds(usage, rounds) for rank, usage in traces[key].items()}


def _under_uneven_routing(job: Job, usages: dict[int, Usage], traces: Traces) -> list[Usage]:
    if not job.config.debug.layout_invariant:
        return [usage.at_bound or usage for usage in usages.values()]
    # Static buffers with room for the load stand for exact ones.
    roomy = job.updated({"parallelism.expert_capacity_factor": REPLAY_LOAD})
    return list(_trace_ranks(roomy.with_kernels(job.kernels), traces).values())


def _needed(usage: Usage, job: Job) -> int:
    """Return the bytes of the tensors, and the allowance for all else on the card."""
    on_gpu = job.target.is_gpu
    fixed = GIB * (CUDA_GIB + (NCCL_GIB if on_gpu and job.layout.ranks > 1 else 0))
    fixed += usage.update if _has_graphs(job) else 0  # It cannot borrow from their pool.
    return int((1 + FRAGMENTATION) * usage.peak + fixed) + (usage.set_apart if on_gpu else 0)


def _has_graphs(job: Job) -> bool:
    return job.config.compile.cuda_graphs and not graph_obstacle(job)


def _checkpoint_bytes(job: Job, state_per_weight: float) -> int:
    """Count the weights, and the state of those trained. LoRA's frozen base is not saved again."""
    trained, master = job.trained.parameters, getattr(torch, job.config.training.dtype)
    weights = trained if job.config.lora.rank else job.cost.parameters
    return round((weights + state_per_weight * trained) * master.itemsize)


def _telling_ranks(job: Job) -> list[int]:
    """Ranks differ only by pipeline stage. One of these has the most to hold, or to compute."""
    layout = job.layout
    if layout.pipeline == 1:
        return [0]
    cuts, sizes, ranks = pipeline_cuts(job), job.cost.layer_parameters, range(layout.pipeline)
    held = [[layer for cut in cuts[rank :: layout.pipeline] for layer in cut] for rank in ranks]
    most_weights = max(ranks, key=lambda rank: sum(sizes[layer] for layer in held[rank]))
    most_in_flight = max(ranks, key=lambda rank: len(held[rank]) * (layout.stages - rank))
    return [
        rank * layout.ranks // layout.pipeline
        for rank in sorted({0, ranks[-1], most_weights, most_in_flight})
    ]


def _compute_seconds(usage: Usage, card: Card) -> float:
    return (
        (usage.work[FLOPS] + usage.work[FLOPS_8] / (2 if card.has_fp8 else 1)) / card.tflops / 1e12
    )


def _traffic(
    usage: Usage, rank: int, card: Card
) -> tuple[collections.Counter[str], collections.Counter[str]]:
    within: collections.Counter[str] = collections.Counter()
    across: collections.Counter[str] = collections.Counter()
    for transfer, size in usage.work.items():
        if isinstance(transfer, Transfer):
            far = round(size * transfer.share_across_nodes(rank, card.gpus_per_node))
            within[transfer.kind] += size - far
            across[transfer.kind] += far
    return within, across
