"""What `debug.layout_invariant` costs a job, and how it can fit with the same bits."""

from titanlite.config.schema import ActivationCheckpoint
from titanlite.plan.cards import Card
from titanlite.plan.estimate import Plan, estimate, estimate_with_room_used
from titanlite.plan.search import Found, recompute_changes
from titanlite.train.job import Job

LADDER = [("selective", "experts"), ("selective", "2"), ("selective", "op"), ("full", None)]
"""Each recomputes about as much as the one before, or more."""


def ordinary_plan(job: Job, card: Card) -> Plan:
    """Plan the same layout and microbatches without the mode, and still uncompiled."""
    batching = job.batching
    changes = {
        "debug.layout_invariant": False,
        "debug.deterministic": False,
        "compile.enable": False,
        "training.global_batch_size": batching.rows,
        "training.local_batch_size": batching.microbatch * batching.per_round,
        "parallelism.pipeline_parallel_microbatch_size": batching.microbatch,
    }
    return estimate_with_room_used(job.updated(changes), card)


def more_recompute(job: Job, card: Card) -> Found | None:
    """Return the first step of the ladder, above the job's own, with which it always fits."""
    for mode in _above(job.config.activation_checkpoint):
        changes = recompute_changes(mode)
        if (plan := estimate(job.updated(changes), card)).always_fits:
            return Found(plan, changes)
    return None


def _above(config: ActivationCheckpoint) -> list[tuple[str, str | None]]:
    own = config.mode, config.selective_ac_option if config.mode == "selective" else None
    return LADDER[LADDER.index(own) + 1 :] if own in LADDER else LADDER


def remedy(found: Found | None) -> str:
    if found:
        return f"With the same bits, it fits with {found.flags}"
    return "More recomputation does not make it fit."
