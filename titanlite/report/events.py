"""What happened in a run: its spikes with their causes, and its skips, resumes and phases."""

import itertools
import math
import statistics
from typing import Any, NamedTuple

import numpy as np

from titanlite.metrics import records
from titanlite.metrics.reading import Lines
from titanlite.metrics.spikes import LEAST_KNOWN, spikes_of_phase
from titanlite.report.runs import Run

MOST_EXPLAINED = 200
"""Of more spikes in a run, only the highest have their lines looked up."""


class Events(NamedTuple):
    spikes: list[dict[str, Any]]
    marks: dict[str, list[int]]
    """For "skipped", "resumed", "phase" and "passed_over", the steps."""


def events_of(run: Run) -> Events:
    columns = run.columns
    steps, warmup = columns["step"].astype(np.int64), columns["warmup"]
    phase_starts = np.flatnonzero(np.diff(np.nan_to_num(columns["phase"]))) + 1
    # The first release recorded no launches, but each began with a warm-up.
    resumes = {*steps[1:][warmup[1:] & ~warmup[:-1]].tolist(), *(x["step"] for x in run.launches)}
    marks = {
        "skipped": steps[columns["skipped"]].tolist(),
        "resumed": sorted(step for step in resumes if steps[0] < step <= steps[-1]),
        "phase": steps[phase_starts].tolist(),
        "passed_over": steps[columns["rows_passed_over"] > 0].tolist(),
    }
    return Events(_spikes(run, phase_starts), marks)


def _spikes(run: Run, phase_starts: np.ndarray) -> list[dict[str, Any]]:
    columns = run.columns
    values = np.stack([columns["loss"], columns["grad_norm"]], 1)
    is_judged = ~columns["skipped"] & np.isfinite(values[:, 0])
    found = columns["spike"] | ~is_judged
    for phase in np.split(np.arange(len(values)), phase_starts):  # The first release marked none.
        judged = phase[is_judged[phase]]
        found[judged] |= spikes_of_phase(values[judged].astype(np.float32))
    spikes = []
    for at in np.flatnonzero(found).tolist():
        before = columns["loss"][max(0, at - LEAST_KNOWN) : at]
        before = before[np.isfinite(before)].tolist()
        spike = {
            "step": int(columns["step"][at]),
            "loss": values[at, 0],
            "grad_norm": values[at, 1],
        }
        spike["usual_loss"] = statistics.median(before) if before else math.nan
        spike |= {"skipped": bool(columns["skipped"][at]), "source": None, "layer": None}
        spikes.append(spike)
    with (
        Lines(run.folder / records.METRICS) as metrics,
        Lines(run.folder / records.LAYERS) as layers,
    ):
        for spike in highest(spikes, MOST_EXPLAINED):
            spike["source"] = _source(metrics, spike["step"])
            line = layers.of_step(spike["step"]) or {}
            spike |= line.get("stood_out") or {}
            spike |= {key: line[key] for key in ("worst_rows", "not_finite") if key in line}
    return spikes


def highest(spikes: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Return, in their order, those that rose most. A loss that is not finite rose most of all."""

    def rise(spike: dict[str, Any]) -> float:
        found = spike["loss"] - spike["usual_loss"]
        return math.inf if math.isnan(found) else found

    return sorted(sorted(spikes, key=rise, reverse=True)[:count], key=lambda each: each["step"])


def _source(metrics: Lines, step: int) -> str | None:
    """Return the source whose loss rose most above its own in the steps before."""
    lines = itertools.takewhile(lambda x: x["step"] <= step, metrics.from_step(step - LEAST_KNOWN))
    *before, now = [line.get("source_loss", {}) for line in lines]

    def rise(name: str) -> float:
        own = [each[name] for each in before if each.get(name) is not None]
        anys = own or [loss for each in before for loss in each.values() if loss is not None]
        return math.inf if now[name] is None else now[name] - statistics.median(anys or [0])

    return max(now, key=rise, default=None)
