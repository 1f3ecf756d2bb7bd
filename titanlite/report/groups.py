"""Sorts runs into groups that differ only by seed, and sums up each group."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from titanlite.config import keys
from titanlite.config.launches import of_training
from titanlite.report.runs import Run

BESIDE_TRAINING = (
    *("job.", "checkpoint.", "metrics.", "profiling.", "comm.", "validation.", "debug.seed"),
    *("training.gc_freq", "training.data_cache"),
)
OF_TRAINING = ("checkpoint.initial_load", "job.plugins")
"""These decide the first weights and the code."""
LAST_STEPS, LAST_SHARE = 100, 0.1
"""The training loss is the mean of the last tenth of the steps, and of at most 100."""


@dataclass(frozen=True)
class Spread:
    values: list[float]
    """One for each seed."""

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))

    @property
    def deviation(self) -> float | None:
        return float(np.std(self.values, ddof=1)) if len(self.values) > 1 else None

    def as_json(self) -> dict[str, Any]:
        return {"mean": self.mean, "deviation": self.deviation, "values": self.values}


@dataclass(frozen=True)
class Group:
    settings: dict[str, Any]
    """Those on which the report's runs differ."""
    runs: list[Run]
    counted: list[Run]
    """Those in the figures: one for each seed, and only finished ones if there are any."""
    step: int
    """The last that all of those have taken."""

    @property
    def label(self) -> str:
        words = (f"{key}={_shown(value)}" for key, value in self.settings.items())
        return " ".join(words) or "all runs"

    @property
    def tokens(self) -> float:
        return float(self.counted[0].up_to(self.step, "tokens")[-1])

    @property
    def validation_step(self) -> int | None:
        shared = set.intersection(*(set(run.validations) for run in self.counted))
        return max((step for step in shared if step <= self.step), default=None)

    def losses(self) -> dict[str, Spread]:
        """Return the training loss, and each validation metric that all of the runs have."""
        found = {"loss": Spread([_final_loss(run, self.step) for run in self.counted])}
        if (step := self.validation_step) is not None:
            lines = [run.validations[step] for run in self.counted]
            names = [name for name in lines[0] if all(name in line for line in lines)]
            found |= {name: Spread([line[name] for line in lines]) for name in names}
        return found

    def speed(self, column: str) -> float:
        """Return the mean over the runs of each one's median steady step."""
        steady = (run.columns[column][~run.columns["warmup"]] for run in self.counted)
        known = [each[np.isfinite(each)] for each in steady]
        medians = [np.median(each) for each in known if len(each)]
        return float(np.mean(medians)) if medians else math.nan

    @property
    def peak_memory_gib(self) -> float:
        return float(
            np.fmax.reduce([np.fmax.reduce(r.columns["peak_memory_gib"]) for r in self.runs])
        )

    def left_out(self) -> list[tuple[Run, str]]:
        seeds = {run.seed: run for run in self.counted}
        return [
            (run, f"it is at step {run.last_step:,}, and others have finished")
            if run.last_step < self.step or run.seed not in seeds
            else (run, f"it has the seed of {seeds[run.seed].name}")
            for run in self.runs
            if all(run is not each for each in self.counted)
        ]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    settings = [_settings(run) for run in runs]
    if len({run.facts.get("data_fingerprint_version") for run in runs}) > 1:
        for each in settings:  # Those of two versions differ for the same data.
            del each["data_fingerprint"]
    names = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in names if len({_shown(s.get(key)) for s in settings}) > 1]
    members: dict[str, list[int]] = {}
    for number, each in enumerate(settings):
        members.setdefault(_shown([each.get(key) for key in differing]), []).append(number)
    # A fingerprint is shown only where no setting tells the groups apart.
    plain = [key for key in differing if not key.endswith("fingerprint")]
    if len({_shown([each.get(key) for key in plain]) for each in settings}) == len(members):
        differing = plain
    return [
        _group({key: settings[found[0]].get(key) for key in differing}, [runs[n] for n in found])
        for found in members.values()
    ]


def _settings(run: Run) -> dict[str, Any]:
    """A run lacks the keys that are newer than it, and had their defaults."""
    given = keys.defaults() | run.settings
    found = {
        key: value
        for key, value in given.items()
        if key.startswith(OF_TRAINING) or not key.startswith(BESIDE_TRAINING)
    }
    found["compile.enable"] = bool(found["compile.enable"])
    found |= {key: run.facts.get(key) for key in ("data_fingerprint", "tokenizer_fingerprint")}
    return found | {"ranks": run.ranks, "resumed_with": _changes_at_resumes(run) or None}


def _changes_at_resumes(run: Run) -> str:
    launches = [(x["step"], of_training(keys.flatten(x["config"]))) for x in run.launches]
    pairs = itertools.pairwise(launches)
    changes = ((step, keys.changes(before, now)) for (_, before), (step, now) in pairs)
    return "; ".join(f"at step {step}, {words}" for step, words in changes if words)


def _group(settings: dict[str, Any], runs: list[Run]) -> Group:
    furthest_first = sorted(runs, key=lambda run: -run.last_step)
    by_seed = {run.seed: run for run in reversed(furthest_first)}
    counted = sorted(by_seed.values(), key=lambda run: run.seed)
    counted = [run for run in counted if run.is_finished] or counted
    step = min(run.last_step for run in counted)
    return Group(settings, runs, [r for r in counted if r.columns["step"][0] <= step], step)


def _final_loss(run: Run, step: int) -> float:
    losses = run.up_to(step, "loss")
    last = losses[-min(LAST_STEPS, math.ceil(LAST_SHARE * len(losses))) :]
    return float(last[np.isfinite(last)].mean()) if np.isfinite(last).any() else math.nan


def _shown(value: Any) -> str:
    if value is None or isinstance(value, str):
        return "unset" if value is None else value
    return json.dumps(value, default=str, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
