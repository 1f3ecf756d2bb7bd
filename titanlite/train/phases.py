"""`[[training.phases]]` and lengths in tokens, resolved to steps from where the run is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from titanlite.config import keys
from titanlite.config.schema import Config, PhaseConfig
from titanlite.data.corpus import sources_of
from titanlite.data.mix import quotas
from titanlite.data.timeline import Past, Position, Stretch, step_reaching, stretch_of
from titanlite.errors import UserError
from titanlite.parallel.layout import Batching, Layout, plan_batching


@dataclass(frozen=True)
class Phase:
    """The part of a phase that is still to come."""

    number: int
    """That of its entry, from 1. What [training] itself sets is phase 0."""
    stretch: Stretch
    local_batch_size: int
    last_step: int

    @property
    def first_step(self) -> int:
        return self.stretch.start.step + 1

    @property
    def end(self) -> Position:
        return self.stretch.after(self.last_step)

    def batching(self, config: Config, layout: Layout) -> Batching:
        changes = {
            "training.global_batch_size": self.stretch.rows,
            "training.local_batch_size": self.local_batch_size,
        }
        microbatch = config.parallelism.pipeline_parallel_microbatch_size
        if config.debug.layout_invariant and microbatch == config.training.local_batch_size:
            changes["parallelism.pipeline_parallel_microbatch_size"] = self.local_batch_size
        try:
            return plan_batching(keys.updated(config, changes) if self.number else config, layout)
        except UserError as error:
            where = f"in entry {self.number} of training.phases, " if self.number else ""
            raise UserError(f"{where}{error}") from None


def resolve_phases(
    config: Config, rows: int, past: Past | None
) -> tuple[list[Phase], dict[str, Any]]:
    """Return the phases that are left, at least one, and the settings that give lengths in steps.

    `rows` is the batch of phase 0. Without the `past`, tokens count as in a new run, and only the
    last phase is returned, since a run may move to ranks that its earlier ones did not suit.
    """
    training, (position, stretches) = config.training, past or Past()
    weights = [source.weight for source in sources_of(training)]
    settings: dict[str, Any] = {"global_batch_size": rows, "weights": weights}
    settings |= {"seq_len": training.seq_len, "local_batch_size": training.local_batch_size}
    timeline, coming, starts = list(stretches), [], [0]
    for number, following in enumerate([*training.phases, None]):
        shares = tuple(quotas(settings["weights"]))
        stretch = Stretch(position, settings["global_batch_size"], settings["seq_len"], shares)
        end = math.inf
        if following:
            reached = step_reaching([*timeline, stretch], following.start_tokens or 0)
            starts.append(following.start_step or reached + 1)
            if past:
                _check_order(starts)
            end = starts[-1] - 1
        if end > position.step:
            timeline.append(stretch)
            coming.append((number, stretch, settings["local_batch_size"], end))
        if following:
            position = stretch.after(max(position.step, starts[-1] - 1))
            settings = settings | following.model_dump(exclude_none=True)

    steps = step_reaching(timeline, training.tokens) if training.tokens else training.steps
    phases = [Phase(n, each, local, int(min(end, steps))) for n, each, local, end in coming]
    entries = [
        entry.model_dump() | {"start_step": start, "start_tokens": None}
        for entry, start in zip(training.phases, starts[1:], strict=True)
    ]
    resolved = {"training.phases": entries, "training.steps": steps, "training.tokens": None}
    resolved |= dict(_schedule_in_steps(config, timeline, steps))
    left = [phase for phase in phases if phase.first_step <= steps] or phases[:1]
    return left if past else left[-1:], resolved


def _check_order(starts: list[int]) -> None:
    if starts[-1] <= starts[-2]:
        raise UserError(
            f"entry {len(starts) - 1} of training.phases starts at step {starts[-1]}, and the one "
            f"before it at step {starts[-2]}. List them in order, at least a step apart."
        )


def _schedule_in_steps(
    config: Config, timeline: list[Stretch], steps: int
) -> Iterator[tuple[str, Any]]:
    schedule = config.lr_scheduler
    if schedule.warmup_tokens:
        yield "lr_scheduler.warmup_steps", step_reaching(timeline, schedule.warmup_tokens)
        yield "lr_scheduler.warmup_tokens", None
    if schedule.decay_tokens:
        total = schedule.total_steps or steps
        tokens = stretch_of(timeline, total).after(total).tokens
        before = step_reaching(timeline, tokens - schedule.decay_tokens)
        yield "lr_scheduler.decay_ratio", max(1, total - before) / total
        yield "lr_scheduler.decay_tokens", None


def begun_phases(entries: list[dict[str, Any]], step: int) -> dict[str, Any]:
    """Return what the resolved `entries` say of the rows up to `step`, to compare on a resume."""
    begun: dict[str, Any] = {}
    for number, entry in enumerate(entries, 1):
        if entry["start_step"] <= step:
            named = {key: entry.get(key) for key in ("start_step", "global_batch_size", "seq_len")}
            named["mix"] = (
                {n: q for n, q in enumerate(quotas(entry["weights"]), 1) if q}
                if entry.get("weights")
                else None
            )
            begun |= {f"phase {number}'s {key}": value for key, value in named.items() if value}
    return begun


def overridden_keys(entries: list[PhaseConfig], step: int) -> dict[str, int]:
    """Return the keys that the resolved `entries` replace from `step` on, with the entry that does."""
    return {
        f"training.{'sources' if key == 'weights' else key}": number
        for number, entry in enumerate(entries, 1)
        if entry.start_step and entry.start_step <= step
        for key in entry.model_dump(exclude_none=True, exclude={"start_step"})
    }
