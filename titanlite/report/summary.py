"""The report as JSON values, which the text and the page both show."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from titanlite.metrics.records import null_if_not_finite
from titanlite.report.events import Events
from titanlite.report.gaps import gap_from
from titanlite.report.groups import Group
from titanlite.report.runs import Run

FORMAT_VERSION = 1

Summary = dict[str, Any]


def summarise(
    groups: Sequence[Group], baseline: Group, events: Mapping[str, Events], notes: list[str]
) -> Summary:
    for group in groups:
        notes += [
            f"{run.name} is not in its group's figures: {why}." for run, why in group.left_out()
        ]
    runs = [
        _of_run(run, number, events[run.name])
        for number, group in enumerate(groups)
        for run in group.runs
    ]
    return null_if_not_finite(
        {
            "format_version": FORMAT_VERSION,
            "settings_that_differ": list(baseline.settings),
            "baseline": next(n for n, group in enumerate(groups) if group is baseline),
            "groups": [_of_group(group, baseline, groups) for group in groups],
            "runs": runs,
            "notes": notes,
        }
    )


def _of_group(group: Group, baseline: Group, groups: Sequence[Group]) -> dict[str, Any]:
    gap = None if group is baseline else gap_from(baseline, group, groups)
    return {
        "label": group.label,
        "settings": group.settings,
        "runs": [run.name for run in group.runs],
        "seeds": [run.seed for run in group.counted],
        "finished": all(run.is_finished for run in group.counted),
        "step": group.step,
        "tokens": int(group.tokens) if math.isfinite(group.tokens) else None,
        "validation_step": group.validation_step,
        "metrics": {name: spread.as_json() for name, spread in group.losses().items()},
        "tokens_per_s": group.speed("tokens_per_s"),
        "mfu": group.speed("mfu"),
        "peak_memory_gib": group.peak_memory_gib,
        "gap": gap and gap._asdict() | {"verdict": gap.verdict},
    }


def _of_run(run: Run, group: int, events: Events) -> dict[str, Any]:
    return {
        "folder": run.name,
        "group": group,
        "seed": run.seed,
        "step": run.last_step,
        "steps": run.settings.get("training.steps"),
        "finished": run.is_finished,
        "marks": events.marks,
        "spikes": events.spikes,
    }
