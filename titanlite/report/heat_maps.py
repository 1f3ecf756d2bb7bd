"""A run's layers over time, at evenly spaced steps: their experts' loads, and their statistics."""

import base64
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from titanlite.metrics import records
from titanlite.metrics.reading import Line, Lines
from titanlite.report.curves import packed
from titanlite.report.runs import Run

LOAD_BYTES, STATISTICS_BYTES = 3_000_000, 1_500_000
"""These are for all of a page's runs together, before base64."""
LEAST_TIMES, MOST_TIMES = 2, 200
STATISTICS = 5
LEVELS_IN_AN_OCTAVE, EVEN_LEVEL = 16, 128
"""A load is stored in a byte, by the logarithm of its ratio to the mean."""


def heat_maps_of(run: Run, runs: int) -> dict[str, Any]:
    shape = run.facts.get("shape", {})
    layers, experts = shape.get("n_layers", 1), shape.get("num_experts", 1)
    maps: dict[str, Any] = {"by_layer": {}}
    if experts:
        times = LOAD_BYTES / runs / (layers * (experts + 4))
        patience = run.settings.get("metrics.log_freq", 10)
        if lines := _sampled(run.folder / records.METRICS, times, _has_loads, patience):
            names = list(lines[0]["moe"])
            loads = np.array([[x["moe"][name]["expert_load"] for name in names] for x in lines])
            ratios = loads / loads.mean(2, keepdims=True).clip(min=1e-9)
            maps["by_layer"]["max_expert_load"] = _map(lines, names, ratios.max(2))
            levels = EVEN_LEVEL + LEVELS_IN_AN_OCTAVE * np.log2(ratios.clip(min=1e-9))
            stored = levels.round().clip(0, 255).astype(np.uint8).tobytes()
            maps["experts"] = {"count": loads.shape[2], "levels": base64.b64encode(stored).decode()}
    times = STATISTICS_BYTES / runs / (4 * STATISTICS * (layers + 2))
    lines = _sampled(run.folder / records.LAYERS, times, lambda line: "layers" in line, 1)
    for name in dict.fromkeys(
        name for x in lines for each in x["layers"].values() for name in each
    ):
        names = list(dict.fromkeys(k for x in lines for k, v in x["layers"].items() if name in v))
        values = [[x["layers"].get(layer, {}).get(name) for layer in names] for x in lines]
        maps["by_layer"][name] = _map(lines, names, np.array(values, float))
    return maps


def _has_loads(line: Line) -> bool:
    return any("expert_load" in layer for layer in line.get("moe", {}).values())


def _sampled(
    file: Path, times: float, is_wanted: Callable[[Line], bool], patience: int
) -> list[Line]:
    """Return a line from after each of some evenly spaced bytes. Each search reads `patience` lines."""
    count, found = int(np.clip(times, LEAST_TIMES, MOST_TIMES)), {}
    with Lines(file) as lines:
        for start in (lines.size * number // count for number in range(count)):
            near = itertools.islice(lines.from_byte(start), patience)
            if line := next(filter(is_wanted, near), None):
                found[line["step"]] = line
    return list(found.values())


def _map(lines: list[Line], layers: list[str], values: np.ndarray) -> dict[str, Any]:
    """`values` are [times, layers]."""
    return {"steps": [line["step"] for line in lines], "layers": layers, "values": packed(values)}
