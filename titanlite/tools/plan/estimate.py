"""From the traces of a job's ranks to what it needs of the hardware."""

import collections
import functools
import importlib.util
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from titanlite.config import keys, rules
from titanlite.config.schema import Config
from titanlite.errors import gist
from titanlite.models import resolve
from titanlite.nn.cost import cost, layer_parameters
from titanlite.nn.decoder import Decoder
from titanlite.nn.lora import add_adapters
from titanlite.ops.choices import OPS
from titanlite.ops.compiler import is_compile_error
from titanlite.ops.kernels import Kernels
from titanlite.parallel.layout import Batching, Layout, plan_batching
from titanlite.parallel.pipeline import balance
from titanlite.tools.plan.cards import Card
from titanlite.tools.plan.counts import FLOPS, FLOPS_8, Transfer
from titanlite.tools.plan.meter import Usage
from titanlite.tools.plan.trace import trace
from titanlite.train.device import GIB
from titanlite.train.selection import compiled_parts, preferred_kernels
from titanlite.train.trainee import compute_dtype

log = logging.getLogger(__name__)

CPU = "cpu"
FRAGMENTATION = 0.08
CUDA_GIB, NCCL_GIB = 1, 2
LEANER = 0.98  # A smaller difference between two plans is within their error.
REPLAY_LOAD = 2.5
"""The fullest rank's share of the tokens' experts over the mean, which young routers reach."""


@dataclass(frozen=True)
class Plan:
    """Memory and traffic are in bytes, for one GPU. Its fields are the keys of `--json`."""

    card: Card
    gpus: int
    layout: Layout
    batching: Batching
    parameters: int
    active_parameters: int
    compiled: list[str]
    kernels: dict[str, str]
    worst_rank: int
    memory: dict[str, int]
    peak_tensor_bytes: int
    allowance_bytes: int
    fits: bool
    replay_peak_tensor_bytes: int | None
    """Under expert parallelism, of a step that overflows and is run again at `REPLAY_LOAD`."""
    replay_fits: bool
    busiest_rank: int
    """The one that computes most. FLOPs and traffic are its own."""
    flops_per_step: int
    sent_within_node: dict[str, int]
    sent_across_nodes: dict[str, int]
    step_seconds_lower_bound: float
    serial_seconds: float
    """Compute and all traffic one after another, at full rate. Layouts are ranked by it."""
    checkpoint_bytes: int

    @property
    def always_fits(self) -> bool:
        return self.fits and self.replay_fits


def estimate(config: Config, layout: Layout, card: Card) -> Plan:
    """With `compile.enable` unset, of the compiled job, unless it does not fit and eager is leaner."""
    resolved = _as_it_runs(config, card)
    if config.compile.enable is not None or not resolved.compile.enable:
        return _estimate(resolved, layout, card)
    eager = functools.partial(
        _estimate, keys.updated(resolved, {"compile.enable": False}), layout, card
    )
    try:
        plan = _estimate(resolved, layout, card)
    except Exception as error:
        if not is_compile_error(error):
            raise
        log.warning("The job is planned as eager, since compiling it fails with %s.", gist(error))
        return eager()
    if plan.fits:
        return plan
    other = eager()
    return other if other.peak_tensor_bytes < LEANER * plan.peak_tensor_bytes else plan


def _estimate(config: Config, layout: Layout, card: Card) -> Plan:
    shape, batching = resolve(config.model)[1], plan_batching(config, layout)
    kernels = _kernels(config, card)
    usages = _trace_ranks(config, layout, card, kernels)
    needed = functools.partial(_needed, layout=layout, card=card)
    worst = max(usages, key=lambda rank: needed(usages[rank]))
    peak, room = usages[worst].peak, card.memory_gib * GIB
    replay = None
    if layout.expert > 1:
        replay = max(_trace_replay(config, layout, card, kernels).values(), key=needed)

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
    size = cost(shape, config.training.seq_len)
    return Plan(
        card=card,
        gpus=layout.ranks,
        layout=layout,
        batching=batching,
        parameters=size.parameters,
        active_parameters=size.active_parameters,
        compiled=compiled_parts(config, kernels),
        kernels={op: getattr(kernels, op) for op in OPS if op != "experts" or shape.moe_layers},
        worst_rank=worst,
        memory=usages[worst].parts,
        peak_tensor_bytes=peak,
        allowance_bytes=needed(usages[worst]) - peak,
        fits=needed(usages[worst]) <= room,
        replay_peak_tensor_bytes=None if replay is None else replay.peak,
        replay_fits=replay is None or needed(replay) <= room,
        busiest_rank=busiest,
        flops_per_step=usages[busiest].work[FLOPS] + usages[busiest].work[FLOPS_8],
        sent_within_node=dict(+within),
        sent_across_nodes=dict(+across),
        step_seconds_lower_bound=max(seconds[busiest], min(seconds.values()) + bubble, *links),
        serial_seconds=seconds[busiest] + bubble + sum(links),
        checkpoint_bytes=_checkpoint_bytes(config),
    )


def _as_it_runs(config: Config, card: Card) -> Config:
    """With the defaults that depend on the device resolved."""
    on_gpu = card.name != CPU
    dtype = compute_dtype(config, torch.device("meta" if on_gpu else "cpu"))
    resolved: dict[str, Any] = {"training.mixed_precision_param": str(dtype).removeprefix("torch.")}
    if config.compile.enable is None:
        resolved["compile.enable"] = on_gpu and not rules.compile_conflict(config)
    return keys.updated(config, resolved)


def _kernels(config: Config, card: Card) -> Kernels:
    capability = None if card.name == CPU else card.capability
    dtype = getattr(torch, str(config.training.mixed_precision_param))
    kernels = preferred_kernels(config, resolve(config.model)[1], capability, dtype)
    if "triton" in (kernels.experts, kernels.loss) and not importlib.util.find_spec("triton"):
        log.warning("Triton is not installed, so PyTorch's kernels are planned. They need more.")
        return replace(kernels, experts="grouped_mm", loss="torch")
    return kernels


def _trace_ranks(config: Config, layout: Layout, card: Card, kernels: Kernels) -> dict[int, Usage]:
    offload = config.training.enable_cpu_offload and card.name != CPU
    ranks = _telling_ranks(config, layout, plan_batching(config, layout))
    return {rank: trace(config, layout, rank, kernels, offload) for rank in ranks}


def _trace_replay(config: Config, layout: Layout, card: Card, kernels: Kernels) -> dict[int, Usage]:
    """A replay runs its blocks eagerly. Static buffers with room for the load stand for exact ones."""
    changes = {"parallelism.expert_capacity_factor": REPLAY_LOAD, "compile.enable": False}
    eager = replace(kernels, experts_compiler="")
    return _trace_ranks(keys.updated(config, changes), layout, card, eager)


def _needed(usage: Usage, layout: Layout, card: Card) -> int:
    """The tensors, and the allowance for all else that takes the card's memory."""
    on_gpu = card.name != CPU
    fixed = GIB * (CUDA_GIB + NCCL_GIB * (on_gpu and layout.ranks > 1))
    return int((1 + FRAGMENTATION) * usage.peak + fixed) + (usage.set_apart if on_gpu else 0)


def _checkpoint_bytes(config: Config) -> int:
    """The trained weights and their two moments. LoRA's frozen base is not saved again."""
    shape, master = resolve(config.model)[1], getattr(torch, config.training.dtype)
    with torch.device("meta"):
        model = Decoder(shape)
    if config.lora.rank:
        add_adapters(model, config.lora, master)
    return 3 * master.itemsize * sum(p.numel() for p in model.parameters() if p.requires_grad)


def _telling_ranks(config: Config, layout: Layout, batching: Batching) -> list[int]:
    """Ranks differ only by pipeline stage. One of these has the most to hold, or to compute."""
    if layout.pipeline == 1:
        return [0]
    shape, seq_len = resolve(config.model)[1], config.training.seq_len
    cuts = balance(shape, seq_len, batching.microbatch * seq_len // layout.sequence, layout.stages)
    sizes, ranks = layer_parameters(shape), range(layout.pipeline)
    held = [[layer for cut in cuts[rank :: layout.pipeline] for layer in cut] for rank in ranks]
    most_weights = max(ranks, key=lambda rank: sum(sizes[layer] for layer in held[rank]))
    most_in_flight = max(ranks, key=lambda rank: len(held[rank]) * (layout.stages - rank))
    return [
        rank * layout.ranks // layout.pipeline
        for rank in sorted({0, ranks[-1], most_weights, most_in_flight})
    ]


def _compute_seconds(usage: Usage, card: Card) -> float:
    return (usage.work[FLOPS] + usage.work[FLOPS_8] / (1 + card.has_fp8)) / card.tflops / 1e12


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
