"""The room in each layer's buffers, which follows the measured loads.

Room is the recent peak, plus a margin that grows with how much the load moves from step to step.
It is set anew before it runs out, or when much of it is idle. The constants come from recorded
runs of small models, whose routing swings more than large ones'.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from titanlite.parallel.experts.sizes import OWN_PAIRS, PAIRS, Routes

SWINGS_OF_MARGIN, LEAST_MARGIN = 4, 0.06
SWINGS_OF_WARNING = 2
"""With less room than this left anywhere, sizes are set anew."""
SWING_MEMORY, MEMORY_AFTER_OVERFLOW, PEAK_MEMORY = 0.8, 0.5, 0.75
OWN_SWING = 0.25
"""The rest of a rank's swing is taken from its peers', since what leaves one comes to another."""
SIZES_PER_EVEN_LOAD = 16
STEPS_BEFORE_SHRINKING, LEAST_SAVING = 5, 0.05
_ARRAYS = ("tables", "last", "peak", "swing")


class Capacities:
    """Its arrays are [layers, 5, ranks]. Every rank computes the same bits from the same loads."""

    def __init__(self, routes: Routes, layers: int) -> None:
        self.routes, self.is_used = routes, routes.even > 0
        self.tables = np.stack([routes.room(routes.factor)] * layers)
        self.last = np.stack([routes.room(1)] * layers)
        self.peak, self.swing = np.zeros(self.tables.shape), np.zeros(self.tables.shape)
        self.age = 0
        """The steps since the sizes were set."""

    def follow(self, loads: np.ndarray) -> bool:
        """Take in a step's loads, and return whether the sizes have changed."""
        moved = np.abs(loads - self.last)
        mean = moved.sum(-1, keepdims=True) / self.is_used.sum(-1, keepdims=True).clip(1)
        swing = (OWN_SWING * moved + (1 - OWN_SWING) * mean) * self.is_used
        # An overflow shows that the earlier steps were too calm to go by.
        memory = MEMORY_AFTER_OVERFLOW if (loads > self.tables).any() else SWING_MEMORY
        self.swing = memory * self.swing + (1 - memory) * swing
        self.peak = np.maximum(loads, PEAK_MEMORY * self.peak + (1 - PEAK_MEMORY) * loads)
        self.last, self.age = loads, self.age + 1

        wanted = self._wanted()
        is_tight = (self._possible(loads + SWINGS_OF_WARNING * self.swing) > self.tables).any()
        is_loose = self._total(wanted) < (1 - LEAST_SAVING) * self._total(self.tables)
        if is_loose and self.age >= STEPS_BEFORE_SHRINKING:
            self.tables = wanted
        elif (
            is_tight
        ):  # Among many layers and peers, one that shrank would be the next to be tight.
            self.tables = np.maximum(wanted, self.tables)
        else:
            return False
        self.age = 0
        return True

    def _wanted(self) -> np.ndarray:
        margin = SWINGS_OF_MARGIN * self.swing + LEAST_MARGIN * self.routes.even
        margin[:, [PAIRS, OWN_PAIRS]] *= 2  # Spare pairs are neither sent nor multiplied.
        unit = np.ceil(self.routes.even / SIZES_PER_EVEN_LOAD).clip(1)
        return self._possible(np.ceil((self.peak + margin) / unit) * unit).astype(np.int64)

    def _possible(self, tables: np.ndarray) -> np.ndarray:
        """Rounds are counted as the fullest, so a load can be a little over the most."""
        return np.maximum(self.last, np.minimum(tables, self.routes.most))

    def _total(self, tables: np.ndarray) -> float:
        return math.fsum((tables[:, self.is_used] / self.routes.even[self.is_used]).flat)

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name)[:, self.is_used].tolist() for name in _ARRAYS}
        return {"made_for": self._made_for(), "age": self.age, **arrays}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sizes for another layout or microbatch say nothing, so they start afresh."""
        if state["made_for"] == self._made_for():
            self.age = state["age"]
            for name in _ARRAYS:
                getattr(self, name)[:, self.is_used] = state[name]

    def _made_for(self) -> dict[str, Any]:
        return {"peers": list(self.routes.peers), "tokens": self.routes.tokens}
