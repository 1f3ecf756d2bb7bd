"""A group's gap from the baseline's: whether the two can be compared, and whether it is noise."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from titanlite.data.mix import quotas
from titanlite.report.groups import Group, Spread
from titanlite.report.runs import Run

T_AT_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179)
"""Student's two-sided bound for 1, 2, 3 and more degrees of freedom."""
RECENT = 0.8
"""A validation from before this share of the steps says little of a run that goes on."""
NAMES_OF_DATA = ("dataset", "dataset_path", "sources", "text_field", "holdout")
OF_VALIDATION = ("dataset", "dataset_path", "sets", "seq_len", "steps", "local_batch_size")


class Gap(NamedTuple):
    metric: str
    gap: float
    noise: float | None
    """Half the width of the gap's 95% interval, if any group has two seeds."""
    obstacles: list[str]

    @property
    def verdict(self) -> str:
        if self.obstacles:
            return f"not comparable: {', '.join(self.obstacles)}"
        if not math.isfinite(self.gap):
            return "a loss is not finite"
        if self.noise is None:
            return "noise unknown: it takes two seeds"
        if abs(self.gap) <= self.noise:
            return "within the seeds' noise"
        return "better" if self.gap < 0 else "worse"


def gap_from(baseline: Group, group: Group, groups: Sequence[Group]) -> Gap:
    """It is that of the validation loss if both have a recent one."""
    theirs, ours = baseline.losses(), group.losses()
    are_recent = all((g.validation_step or 0) >= RECENT * g.step for g in (baseline, group))
    has_both = are_recent and "validation_loss" in theirs.keys() & ours.keys()
    metric = "validation_loss" if has_both else "loss"
    a, b = theirs[metric], ours[metric]
    # A group with one seed is taken to vary as the others do.
    others = [
        each.losses().get(metric) for each in groups if not any(_obstacles(baseline, each, metric))
    ]
    noise = _noise(a, b, [each for each in others if each])
    return Gap(metric, b.mean - a.mean, noise, list(_obstacles(baseline, group, metric)))


def _noise(a: Spread, b: Spread, comparable: Sequence[Spread]) -> float | None:
    """This is Student's interval, with the variance of both groups, or else of all."""
    both = [a, b] if min(len(a.values), len(b.values)) > 1 else comparable
    known = [
        (len(s.values) - 1, d) for s in both if (d := s.deviation) is not None and math.isfinite(d)
    ]
    if not (freedom := sum(count for count, _ in known)):
        return None
    variance = sum(count * deviation**2 for count, deviation in known) / freedom
    bound = T_AT_95[freedom - 1] if freedom <= len(T_AT_95) else 1.96 + 2.6 / freedom
    return bound * math.sqrt(variance * (1 / len(a.values) + 1 / len(b.values)))


def _obstacles(a: Group, b: Group, metric: str) -> Iterator[str]:
    first, second = a.counted[0], b.counted[0]
    if first.facts.get("tokenizer_fingerprint") != second.facts.get("tokenizer_fingerprint"):
        yield "another tokenizer"
    elif not _have_same_data(first, second):
        yield "other data"
    if any(run.has_diverged for run in (*a.runs, *b.runs)):
        yield "a seed has diverged"
    if metric == "loss":
        tokens = a.tokens, b.tokens
    else:
        tokens = _validated_at(a), _validated_at(b)
        runs = *a.counted, *b.counted
        by_content = all(run.facts.get("validation_fingerprint") for run in runs)
        if len({repr(_validation_of(run, by_content)) for run in runs}) > 1:
            yield "other validation text"
    if abs(tokens[0] - tokens[1]) > 1e-3 * max(tokens):  # Another batch size ends a little apart.
        yield f"{tokens[1]:,.0f} tokens against {tokens[0]:,.0f}"


def _validated_at(group: Group) -> float:
    return float(group.counted[0].up_to(group.validation_step or group.step, "tokens")[-1])


def _have_same_data(a: Run, b: Run) -> bool:
    if (_later_mixes(a), a.earlier_data) != (_later_mixes(b), b.earlier_data):
        return False
    # Only fingerprints of one version can be compared.
    if a.facts.get("data_fingerprint_version") == b.facts.get("data_fingerprint_version"):
        return a.facts.get("data_fingerprint") == b.facts.get("data_fingerprint")
    return all(
        a.settings.get(f"training.{k}") == b.settings.get(f"training.{k}") for k in NAMES_OF_DATA
    )


def _later_mixes(run: Run) -> list[list[int]]:
    phases = run.settings.get("training.phases", [])
    return [quotas(phase["weights"]) for phase in phases if "weights" in phase]


def _validation_of(run: Run, by_content: bool) -> list[Any]:
    """Each rank reads `validation.steps` batches, except under layout invariance."""
    dataset, path, sets, seq_len, steps, batch = (
        run.settings.get(f"validation.{key}") for key in OF_VALIDATION
    )
    layout = run.facts.get("layout", {})
    readers = run.ranks // math.prod(layout.get(k, 1) for k in ("tensor", "context", "pipeline"))
    readers = 1 if run.settings.get("debug.layout_invariant") else readers
    rows = steps * batch * readers if steps and batch and steps > 0 else None
    text = run.facts["validation_fingerprint"] if by_content else path or dataset or sets
    return [text, seq_len, rows]
