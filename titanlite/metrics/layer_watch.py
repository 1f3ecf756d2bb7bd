"""Decides which steps get a line in layers.jsonl, and works out each layer's statistics."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from titanlite.metrics import spikes
from titanlite.metrics.step_stats import StepStats

INTERVAL, SPIKE, SKIPPED = "interval", "spike", "skipped"
KEPT_SHARE = 0.9
"""The decay of the running means that a spike's layers are compared with."""

Layers = dict[str, dict[str, float]]
"""For "embedding", each layer's number and "output", its statistics by name."""


class LayerWatch:
    """It steers nothing. Its state is saved so that a resumed run records what an unbroken one does."""

    def __init__(self, freq: int, dim: int) -> None:
        self.freq, self.dim = freq, dim
        self.recent: collections.deque[list[float]] = collections.deque(maxlen=spikes.WINDOW)
        self.usual: Layers = {}

    def why_recorded(self, step: int, stats: StepStats, skipped: bool) -> str | None:
        """Call this once for each step. All ranks have the same statistics, and so agree."""
        now = [stats.loss, stats.grad_norm]
        is_spike = len(self.recent) >= spikes.LEAST_KNOWN and spikes.is_spike(
            np.array(self.recent).T, np.array(now)
        )
        if skipped:
            return SKIPPED
        self.recent.append(now)
        if is_spike:
            return SPIKE
        return INTERVAL if self.freq and step and step % self.freq == 0 else None

    def forget(self) -> None:
        """Another mix or batch size has other usual values."""
        self.recent.clear()
        self.usual = {}

    def layers(self, stats: StepStats, tokens: int) -> Layers:
        """Return all that is known before the update."""
        layers = norms_by_layer(stats.names, {"grad_norm": stats.squares})
        if stats.residual_squares is not None and stats.peaks is not None:
            sizes = np.sqrt(stats.residual_squares / (tokens * self.dim))
            *of_attention, of_logits = stats.peaks.tolist()
            for layer, (size, peak) in enumerate(zip(sizes.tolist(), of_attention, strict=True)):
                layers.setdefault(str(layer), {})["residual_rms"] = rounded(size)
                if peak != -math.inf:
                    layers[str(layer)]["attention_peak"] = rounded(peak)
            layers.setdefault("output", {})["logit_peak"] = rounded(of_logits)
        return dict(sorted(layers.items(), key=lambda item: _depth(item[0])))

    def learn(self, layers: Layers) -> None:
        """Take in an ordinary step."""
        for layer, values in layers.items():
            usual = self.usual.setdefault(layer, {})
            for name, value in values.items():
                if math.isfinite(value):
                    usual[name] = KEPT_SHARE * usual.get(name, value) + (1 - KEPT_SHARE) * value

    def stood_out(self, layers: Layers) -> dict[str, Any] | None:
        """Return the first statistic that is not finite, or else that furthest above its usual value."""
        for name in ("residual_rms", "logit_peak", "grad_norm"):
            order = reversed(layers) if name == "grad_norm" else layers  # As backward goes.
            for layer in order:
                if not math.isfinite(layers[layer].get(name, 0)):
                    return {"layer": layer, "statistic": name, "ratio": None}
        ratios = [
            {"layer": layer, "statistic": name, "ratio": rounded(value / usual)}
            for layer, values in layers.items()
            for name, value in values.items()
            if (usual := self.usual.get(layer, {}).get(name, 0)) > 0
        ]
        return max(ratios, key=lambda each: each["ratio"], default=None)  # type: ignore[arg-type,return-value]

    def state_dict(self) -> dict[str, Any]:
        return {"layer_watch": {"recent": list(self.recent), "usual": self.usual}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.recent.extend(state["layer_watch"]["recent"])
        self.usual = state["layer_watch"]["usual"]


def layer_of(parameter: str) -> str:
    first, second, *_ = parameter.split(".")
    return {"layers": second, "tok_embeddings": "embedding"}.get(first, "output")


def norms_by_layer(names: list[str], squares: Mapping[str, np.ndarray]) -> Layers:
    """Each of `squares` has a value for each of the parameters' `names`."""
    layers, numbers = np.unique([layer_of(name) for name in names], return_inverse=True)
    sums = {name: np.bincount(numbers, values) for name, values in squares.items()}
    return {
        layer: {name: rounded(math.sqrt(each[number])) for name, each in sums.items()}
        for number, layer in enumerate(layers.tolist())
    }


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _depth(layer: str) -> float:
    return int(layer) if layer.isdecimal() else {"embedding": -1, "output": math.inf}[layer]
