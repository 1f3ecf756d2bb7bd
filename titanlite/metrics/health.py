"""Watches a run's speed and memory: warm-up apart from steady steps, recompiles, waits and leaks."""

import collections
import itertools
import logging

import numpy as np

from titanlite.config.schema import Config
from titanlite.metrics.step_stats import StepStats
from titanlite.parallel.mesh import World
from titanlite.runtime import allocator
from titanlite.runtime.device import GIB, memory_in_use
from titanlite.torch_private import graphs_compiled

log = logging.getLogger(__name__)

WARMUP_STEPS = 2
WINDOW_STEPS, WINDOWS = 25, 5
LEAST_RISE = 64 * 2**20


class Health:
    def __init__(self, config: Config, world: World) -> None:
        self.config, self.device, self.rank = config, world.device, world.rank
        self.waits_by_rank = np.zeros(world.layout.ranks)
        self.allocator_waits = self.steps_that_waited = 0
        self.steps = self.graphs = 0
        self.warmup_s = self.steady_s = self.steady_tokens = 0.0
        self.may_compile_until = 0
        self.readings: list[int] = []
        self.floors: collections.deque[int] = collections.deque(maxlen=WINDOWS)

    @property
    def warming_up(self) -> bool:
        """Whether the last step that was observed is a warm-up step."""
        return self.steps <= WARMUP_STEPS

    def expect_new_shapes(self) -> None:
        self.may_compile_until = self.steps + WARMUP_STEPS

    def observe(self, step: int, seconds: float, stats: StepStats, tokens: float) -> None:
        """`tokens` are the step's, for each device."""
        self.steps += 1
        self._check_allocator(step, stats.notes["allocator_waits"].copy())
        graphs_before, self.graphs = self.graphs, graphs_compiled()
        if self.warming_up:
            self.warmup_s += seconds
            return
        self.steady_s += seconds
        self.steady_tokens += tokens
        if self.graphs > graphs_before and self.steps > self.may_compile_until:
            log.warning(
                "Step %d compiled %d more graph(s). TORCH_LOGS=recompiles shows why.",
                step,
                self.graphs - graphs_before,
            )
        self.readings.append(memory_in_use(self.device))
        if len(self.readings) == WINDOW_STEPS:
            self.floors.append(min(self.readings))
            self.readings.clear()
            self._check_for_leak()

    def _check_allocator(self, step: int, waits_by_rank: np.ndarray) -> None:
        # The statistics were gathered before the update. For this rank there is a later count.
        waits_by_rank[self.rank] = allocator.waits_so_far(self.device)
        new, self.waits_by_rank = waits_by_rank - self.waits_by_rank, waits_by_rank
        self.allocator_waits = int(new.max())
        # The first step's count includes start-up, and the compiler's trials of its kernels.
        if not self.allocator_waits or self.steps == 1:
            return
        self.steps_that_waited += 1
        if self.steps_that_waited.bit_count() == 1:  # Warn at the 1st, 2nd, 4th, 8th, and so on.
            log.warning(
                "Step %d waited %d time(s) for the allocator to free memory on rank %d, whose GPU "
                "is full. %d step(s) have waited so far. To stop it:\n%s",
                step, self.allocator_waits, new.argmax(), self.steps_that_waited,
                allocator.ways_to_use_less(self.config, self.device),
            )  # fmt: skip

    def _check_for_leak(self) -> None:
        """Warn if memory's floor rose in every window. A save or a validation lifts it only once."""
        least = LEAST_RISE / (WINDOWS - 1)
        keeps_rising = all(b - a > least for a, b in itertools.pairwise(self.floors))
        if len(self.floors) == WINDOWS and keeps_rising:
            log.warning(
                "Memory keeps rising: from %.2f to %.2f GiB in %d steps. On a GPU, "
                "profiling.enable_memory_snapshot shows what holds it.",
                self.floors[0] / GIB, self.floors[-1] / GIB, (WINDOWS - 1) * WINDOW_STEPS,
            )  # fmt: skip
            self.floors.clear()

    def summarise(self) -> None:
        if not self.warming_up:
            speed = self.steady_tokens / self.steady_s
            log.info(
                f"Warm-up: {WARMUP_STEPS} steps in {self.warmup_s:.1f} s. Steady: {speed:,.0f} "
                "tokens a second per device."
            )
