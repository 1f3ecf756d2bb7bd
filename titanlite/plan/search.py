"""Finds the layouts, microbatch sizes and checkpointing modes that fit, best first.

There are thousands, and a trace takes seconds. So a rough guess, from the parameter counts alone,
decides which ones get traced. Only traces say what fits, and in what order.

Under `debug.layout_invariant` it keeps what decides the bits: the step's rows, the microbatch, and
the tensor and context degrees.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from titanlite.config import keys
from titanlite.data.timeline import Past
from titanlite.errors import UserError
from titanlite.parallel.layout import KEYS, Layout, divisors, possible_layouts
from titanlite.plan.cards import Card
from titanlite.plan.estimate import Plan, estimate
from titanlite.plan.guess import guess_bytes, guess_seconds
from titanlite.runtime.device import GIB
from titanlite.train.job import Job
from titanlite.train.phases import resolve_phases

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


def search(job: Job, gpus: int, card: Card, rows: int, budget: int = TRACES) -> list[Found]:
    """The step keeps its `rows`, so every result trains alike."""
    found: list[Found] = []
    least, is_invariant = _least_microbatch(job), job.config.debug.layout_invariant

    def attempt(layout: Layout, microbatch: int, mode: tuple[str, str | None]) -> Plan | None:
        nonlocal budget
        budget -= 1 if layout.pipeline == 1 else 3
        changes = _changes(job, layout, rows, microbatch, mode)
        plan = estimate(job.updated(changes, layout=layout), card)
        if not plan.always_fits:
            return None
        found.append(Found(plan, changes))
        return plan

    for layout in _promising(job, gpus, card, rows):
        if budget <= 0:
            break
        # From the leanest setting up: recompute less, and then take more rows at once.
        best = None
        for mode in MODES:
            if budget <= 0 or (plan := attempt(layout, least, mode)) is None:
                break
            best = plan, mode
        if is_invariant or not best or budget <= 0:
            continue
        if (microbatch := _largest_microbatch(best[0], rows)) > 1:
            with contextlib.suppress(UserError):  # Some phase's batch may not suit it.
                attempt(layout, microbatch, best[1])
    if not found:  # The guess may be too high, or the budget spent on faster layouts.
        for layout in _promising(job, gpus, card, rows, leanest=True, slack=1.5)[:1]:
            attempt(layout, least, MODES[0])
    # Of two that tie, the larger recomputes less pointwise work, or launches fewer kernels.
    return sorted(
        found, key=lambda each: (each.plan.overlapped_seconds, -each.plan.peak_tensor_bytes)
    )


def gpus_needed(job: Job, gpus: int, card: Card, rows: int) -> Found | None:
    """Double the GPUs until something fits. The step grows only if they outnumber its rows."""
    while (gpus := gpus * 2) <= MOST_GPUS:
        if not job.config.debug.layout_invariant:
            rows = max(rows, gpus)
        fastest, leanest = (_promising(job, gpus, card, rows, lean)[:1] for lean in (False, True))
        for layout in dict.fromkeys(fastest + leanest):
            changes = _changes(job, layout, rows, _least_microbatch(job), MODES[0])
            if (plan := estimate(job.updated(changes, layout=layout), card)).always_fits:
                return Found(plan, changes)
    return None


def recompute_changes(mode: tuple[str, str | None]) -> dict[str, Any]:
    option = {"activation_checkpoint.selective_ac_option": mode[1]} if mode[1] else {}
    return {"activation_checkpoint.mode": mode[0]} | option


def _least_microbatch(job: Job) -> int:
    return job.batching.microbatch if job.config.debug.layout_invariant else 1


def _keeps_arithmetic(job: Job, layout: Layout) -> bool:
    own = job.config.parallelism
    degrees = own.tensor_parallel_degree, own.context_parallel_degree
    return (layout.tensor, layout.context) == degrees


def _changes(
    job: Job, layout: Layout, rows: int, microbatch: int, mode: tuple[str, str | None]
) -> dict[str, Any]:
    changes: dict[str, Any] = {
        f"parallelism.{key}": getattr(layout, kind) for kind, key in KEYS.items()
    }
    local = microbatch
    if layout.pipeline > 1:
        changes["parallelism.pipeline_parallel_microbatch_size"] = microbatch
    if layout.pipeline > 1 and not job.config.debug.layout_invariant:
        # Enough microbatches a round to make the bubble small.
        each = rows // layout.data // microbatch
        local *= max(
            (n for n in divisors(each) if n <= 4 * layout.pipeline and n % layout.pipeline == 0),
            default=1,
        )
    changes |= {"training.global_batch_size": rows, "training.local_batch_size": local}
    return changes | recompute_changes(mode)


def _largest_microbatch(plan: Plan, rows: int) -> int:
    peak = max(plan.peak_tensor_bytes, plan.replay_peak_tensor_bytes or 0)
    room = plan.card.memory_gib * GIB - peak - plan.allowance_bytes
    per_row = 1.1 * (plan.memory["activations"] + plan.memory["workspace"])
    each = rows // plan.layout.data // plan.layout.pipeline
    return max((n for n in divisors(each) if (n - 1) * per_row <= room), default=1)


def _promising(
    job: Job, gpus: int, card: Card, rows: int, leanest: bool = False, slack: float = 0.9
) -> list[Layout]:
    """List the layouts guessed to need at most `slack` times the card's memory, fastest or leanest first."""
    config, guesses, least = job.requested, {}, _least_microbatch(job)
    for possible in possible_layouts(config, job.model, gpus):
        layout = possible.on_nodes_of(card.gpus_per_node)
        if config.debug.layout_invariant and not _keeps_arithmetic(job, layout):
            continue
        memory, seconds = guess_bytes(job, layout), guess_seconds(job, layout, card, rows)
        splits = rows % (least * layout.data * layout.pipeline) == 0
        if memory < slack * card.memory_gib * GIB and splits:
            guesses[layout] = memory if leanest else seconds
    ordered = sorted(guesses, key=guesses.__getitem__)
    # Layouts that differ only in replication are near twins, and would use up the budget.
    distinct: dict[Layout, Layout] = {}
    for layout in ordered[:200]:
        with contextlib.suppress(UserError):
            changed = keys.updated(config, _changes(job, layout, rows, least, MODES[0]))
            for phase in resolve_phases(changed, rows, Past())[0]:
                phase.batching(changed, layout)
            distinct.setdefault(dataclasses.replace(layout, replicate=1, shard=1), layout)
    return list(distinct.values())
