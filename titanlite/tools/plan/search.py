"""Finds the layouts, microbatch sizes and checkpointing modes that fit, best first.

There are thousands, and a trace takes seconds. So a rough guess, from the parameter counts alone,
decides which ones get traced. Only traces say what fits, and in what order.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.cost import cost, layer_parameters
from titanlite.nn.shape import Shape
from titanlite.parallel.layout import KEYS, Layout, divisors, plan_batching, possible_layouts
from titanlite.tools.plan.cards import Card
from titanlite.tools.plan.estimate import Plan, estimate
from titanlite.train.device import GIB

TRACES = 17
"""The budget of one search, in plans. A pipeline's costs three, for its several ranks."""
MODES = [("full", None), ("selective", "op"), ("selective", "2"), ("none", None)]
MOST_GPUS = 2**16


class Found(NamedTuple):
    plan: Plan
    changes: dict[str, Any]

    @property
    def flags(self) -> str:
        return " ".join(f"--{key}={value}" for key, value in self.changes.items())


def search(config: Config, gpus: int, card: Card, rows: int, budget: int = TRACES) -> list[Found]:
    """The step keeps its `rows`, so every result trains alike."""
    found: list[Found] = []

    def attempt(layout: Layout, microbatch: int, mode: tuple[str, str | None]) -> Plan | None:
        nonlocal budget
        budget -= 1 if layout.pipeline == 1 else 3
        changes = _changes(layout, rows, microbatch, mode)
        plan = estimate(keys.updated(config, changes), layout, card)
        found.extend([Found(plan, changes)] * plan.always_fits)
        return plan if plan.always_fits else None

    for layout in _promising(config, gpus, card, rows):
        if budget <= 0:
            break
        # From the leanest setting up: recompute less, and then take more rows at once.
        best = None
        for mode in MODES:
            if budget <= 0 or (plan := attempt(layout, 1, mode)) is None:
                break
            best = plan, mode
        if best and budget > 0 and (microbatch := _largest_microbatch(config, best[0], rows)) > 1:
            attempt(layout, microbatch, best[1])
    if not found:  # The guess may be too high, or the budget spent on faster layouts.
        for layout in _promising(config, gpus, card, rows, leanest=True, slack=1.5)[:1]:
            attempt(layout, 1, MODES[0])
    # Of two that tie, the larger recomputes less pointwise work, or launches fewer kernels.
    return sorted(found, key=lambda each: (each.plan.serial_seconds, -each.plan.peak_tensor_bytes))


def gpus_needed(config: Config, gpus: int, card: Card, rows: int) -> Found | None:
    """Double the GPUs until something fits. The step grows only if they outnumber its rows."""
    while (gpus := gpus * 2) <= MOST_GPUS:
        fastest, leanest = (
            _promising(config, gpus, card, max(rows, gpus), lean)[:1] for lean in (False, True)
        )
        for layout in dict.fromkeys(fastest + leanest):
            changes = _changes(layout, max(rows, gpus), 1, MODES[0])
            if (plan := estimate(keys.updated(config, changes), layout, card)).always_fits:
                return Found(plan, changes)
    return None


def _changes(
    layout: Layout, rows: int, microbatch: int, mode: tuple[str, str | None]
) -> dict[str, Any]:
    changes: dict[str, Any] = {
        f"parallelism.{key}": getattr(layout, kind) for kind, key in KEYS.items()
    }
    local = microbatch
    if layout.pipeline > 1:  # Enough microbatches a round to make the bubble small.
        each = rows // layout.data // microbatch
        local *= max(
            (n for n in divisors(each) if n <= 4 * layout.pipeline and n % layout.pipeline == 0),
            default=1,
        )
        changes["parallelism.pipeline_parallel_microbatch_size"] = microbatch
    changes |= {
        "training.global_batch_size": rows,
        "training.local_batch_size": local,
        "activation_checkpoint.mode": mode[0],
    }
    return changes | ({"activation_checkpoint.selective_ac_option": mode[1]} if mode[1] else {})


def _largest_microbatch(config: Config, plan: Plan, rows: int) -> int:
    peak = max(plan.peak_tensor_bytes, plan.replay_peak_tensor_bytes or 0)
    room = plan.card.memory_gib * GIB - peak - plan.allowance_bytes
    per_row = 1.1 * (plan.memory["activations"] + plan.memory["workspace"])
    each = rows // plan.layout.data // plan.layout.pipeline
    return max((n for n in divisors(each) if (n - 1) * per_row <= room), default=1)


def _promising(
    config: Config, gpus: int, card: Card, rows: int, leanest: bool = False, slack: float = 0.9
) -> list[Layout]:
    """Layouts guessed to need at most `slack` times the card's memory, fastest or leanest first."""
    shape, guesses = resolve(config.model)[1], {}
    model = _Counts(shape, config)
    for layout in possible_layouts(config, shape, gpus):
        memory, seconds = model.guess(layout, card, rows)
        if memory < slack * card.memory_gib * GIB and rows % (layout.data * layout.pipeline) == 0:
            guesses[layout] = memory if leanest else seconds
    ordered = sorted(guesses, key=guesses.__getitem__)
    # Layouts that differ only in replication are near twins, and would use up the budget.
    distinct: dict[Layout, Layout] = {}
    for layout in ordered[:200]:
        with contextlib.suppress(UserError):
            plan_batching(keys.updated(config, _changes(layout, rows, 1, MODES[0])), layout)
            distinct.setdefault(dataclasses.replace(layout, replicate=1, shard=1), layout)
    return list(distinct.values())


class _Counts:
    def __init__(self, shape: Shape, config: Config) -> None:
        self.shape, self.seq_len = shape, config.training.seq_len
        self.cost, self.largest = cost(shape, self.seq_len), max(layer_parameters(shape))
        self.routed_each = (
            3 * shape.num_experts * shape.dim * shape.moe_inter_dim * bool(shape.moe_layers)
        )
        self.state_bytes = (
            2
            if config.lora.rank
            else 0
            if config.training.enable_cpu_offload
            else 16
            if config.training.dtype == "float32"
            else 8
        )

    def guess(self, layout: Layout, card: Card, rows: int) -> tuple[float, float]:
        """Bytes with everything recomputed, and seconds a step."""
        shape, piped = self.shape, layout.pipeline > 1
        routed = self.routed_each * len(shape.moe_layers)
        # The weights that a rank gathers, of its stage and of one layer.
        stage = (
            routed / layout.expert + (self.cost.parameters - routed) / layout.tensor
        ) / layout.pipeline
        layer = (
            self.routed_each / layout.expert
            + max(0, self.largest - self.routed_each) / layout.tensor
        )
        table, sharers = shape.vocab_size * shape.dim, layout.shard * layout.sequence
        row = 2 * shape.dim * self.seq_len / layout.sequence
        memory = self.state_bytes * self.cost.parameters / (layout.pipeline * sharers)
        memory += max(8 * table, 14 * layer) + 6 * stage * piped + row * (shape.n_layers + 40)

        def rate(span: int, ring: bool = True) -> float:
            if span <= card.gpus_per_node:
                return 1e9 * card.node_gb_s
            return 1e9 * (
                min(card.node_gb_s, card.network_gb_s * card.gpus_per_node / layout.tensor)
                if ring
                else card.network_gb_s
            )

        microbatches, layers = rows / layout.data, shape.n_layers / layout.pipeline
        per_round = min(microbatches, 4 * layout.pipeline) if piped else 1
        compute = (
            self.cost.flops_per_token * rows * self.seq_len / layout.ranks / (card.tflops * 1e12)
        )
        each_layer = 8 * (layout.tensor - 1) / rate(layout.tensor, False)
        each_layer += 8 * (1 - 1 / layout.context) / rate(layout.sequence, False)
        each_layer += 4 * min(layout.expert - 1, 1.5 * shape.top_k) / rate(layout.expert, False)
        weights = 8 * stage * (1 - 1 / sharers) / rate(sharers) + 8 * stage / sharers * (
            layout.replicate > 1
        ) / rate(layout.ranks, False)
        seconds = (
            compute * (1 + (layout.pipeline - 1) / per_round)
            + microbatches * layers * row * each_layer
        )
        return memory, seconds + weights * microbatches / per_round
