"""Watches a run's speed and memory: warm-up apart from steady steps, recompiles, and leaks."""

import collections
import itertools
import logging

import torch

from titanlite.ops.compiler import graphs_compiled
from titanlite.train.device import GIB, memory_in_use

log = logging.getLogger(__name__)

WARMUP_STEPS = 2
WINDOW_STEPS, WINDOWS = 25, 5
LEAST_RISE = 64 * 2**20


class Health:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps = self.graphs = 0
        self.warmup_s = self.steady_s = 0.0
        self.readings: list[int] = []
        self.floors: collections.deque[int] = collections.deque(maxlen=WINDOWS)

    @property
    def warming_up(self) -> bool:
        """Of the step last observed."""
        return self.steps <= WARMUP_STEPS

    def observe(self, step: int, seconds: float) -> None:
        self.steps += 1
        graphs, self.graphs = self.graphs, graphs_compiled()
        if self.warming_up:
            self.warmup_s += seconds
            return
        self.steady_s += seconds
        if self.graphs > graphs:
            log.warning(
                "Step %d compiled %d more graph(s). TORCH_LOGS=recompiles shows why.",
                step,
                self.graphs - graphs,
            )
        self.readings.append(memory_in_use(self.device))
        if len(self.readings) == WINDOW_STEPS:
            self.floors.append(min(self.readings))
            self.readings.clear()
            self._check_floors()

    def _check_floors(self) -> None:
        """A save or a validation lifts memory once. A leak lifts its floor in every window."""
        least = LEAST_RISE / (WINDOWS - 1)
        if len(self.floors) == WINDOWS and all(
            b - a > least for a, b in itertools.pairwise(self.floors)
        ):
            log.warning(
                "Memory keeps rising: from %.2f to %.2f GiB in %d steps. On a GPU, "
                "profiling.enable_memory_snapshot shows what holds it.",
                self.floors[0] / GIB, self.floors[-1] / GIB, (WINDOWS - 1) * WINDOW_STEPS,
            )  # fmt: skip
            self.floors.clear()

    def summarise(self, tokens_per_device_step: float) -> None:
        if steady := max(0, self.steps - WARMUP_STEPS):
            speed = tokens_per_device_step * steady / self.steady_s
            log.info(
                f"Warm-up: {WARMUP_STEPS} steps in {self.warmup_s:.1f} s. Steady: {speed:,.0f} "
                "tokens a second per device."
            )
