"""A run's curves, thinned to a size that a page can hold.

Steps are put in buckets that keep their mean, their lowest and their highest value, so thinning hides
no spike.
"""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from titanlite.report.runs import Run

CURVE_BYTES = 7_000_000
"""This is for all of a page's runs together."""
BUCKET_BYTES = 70
MOST_BUCKETS, MOST_VALIDATIONS = 20_000, 500
WITH_RANGE = ("loss", "grad_norm")


def bucket_width(runs: Sequence[Run]) -> int:
    """It is one for all runs, so that their buckets have the same steps."""
    buckets = min(MOST_BUCKETS, CURVE_BYTES / BUCKET_BYTES / len(runs))
    return math.ceil(max(len(run.columns["step"]) for run in runs) / buckets)


def packed(values: Any) -> str:
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def curves_of(run: Run, width: int) -> dict[str, Any]:
    columns = run.columns
    starts = np.flatnonzero(np.diff((columns["step"] - 1) // width, prepend=-1))
    ends = np.append(starts[1:], len(columns["step"])) - 1
    with np.errstate(all="ignore"):
        per_token = np.nan_to_num(1e12 * columns["tflops"] / columns["tokens_per_s"], posinf=0)
        axes = {
            "step": columns["step"],
            "tokens": columns["tokens"],
            "flops": np.nancumsum(per_token * np.diff(columns["tokens"], prepend=0)),
            "seconds": np.nancumsum(columns["step_s"]),
        }
        series = {}
        for name in (*WITH_RANGE, "lr", "tokens_per_s"):
            values = np.where(np.isfinite(columns[name]), columns[name], np.nan)
            counts = np.add.reduceat(~np.isnan(values), starts, dtype=np.int64)
            series[name] = {"mean": packed(np.add.reduceat(np.nan_to_num(values), starts) / counts)}
            if name in WITH_RANGE and width > 1:
                series[name]["low"] = packed(np.fmin.reduceat(values, starts))
                series[name]["high"] = packed(np.fmax.reduceat(values, starts))
    return {
        "x": {name: packed(values[ends]) for name, values in axes.items()},
        "series": series,
        "validations": _validations(run),
    }


def _validations(run: Run) -> dict[str, Any]:
    """Of very many, each bucket keeps its highest. The last is always there."""
    found = {}
    names = dict.fromkeys(name for line in run.validations.values() for name in line)
    for name in names:
        points = np.array([(step, v[name]) for step, v in run.validations.items() if name in v])
        parts = np.array_split(
            points[:-1], min(len(points), MOST_VALIDATIONS // math.isqrt(len(names)))
        )
        kept = np.array([*(each[each[:, 1].argmax()] for each in parts if len(each)), points[-1]])
        found[name] = {"step": packed(kept[:, 0]), "mean": packed(kept[:, 1])}
    return found
