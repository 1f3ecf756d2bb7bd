"""What each step's dispatch is told: the sizes of its buffers, or to read them exactly."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from titanlite.checkpoint.stateful import Stateful
from titanlite.metrics.step_stats import StepStats
from titanlite.output import say_once
from titanlite.parallel.expert_parallel import take_loads
from titanlite.parallel.experts.capacities import Capacities
from titanlite.parallel.experts.lanes import Lanes, Place, lanes_of
from titanlite.parallel.experts.loads import Loads
from titanlite.parallel.experts.operators import Link
from titanlite.parallel.experts.sizes import Routes, Sizes
from titanlite.parallel.pair_dispatch import PairDispatcher

CALM_STEPS = 10


class DispatchPolicy(Stateful, Protocol):
    resizes: int
    """It grows whenever a buffer's size changes."""

    @property
    def exact(self) -> bool:
        """Whether the next step starts with exact dispatch."""

    def prepare(self, exact: bool) -> None:
        """Set up the passes that follow. Outside a step, where nobody checks, they are exact."""

    def take_loads(self) -> Loads | None: ...

    def overflowed(self, stats: StepStats) -> bool:
        """Whether some tokens found no room in buffers that were not exact."""

    def observe(self, stats: StepStats) -> None:
        """Learn from a step in which every token reached its experts."""


class CapacityPolicy:
    """Every step starts with buffers that follow the earlier steps' loads, unless `exact`."""

    def __init__(
        self,
        place: Place,
        stages: Sequence[dict[int, Link]],
        layers: list[int],
        exact: bool,
        warns: bool,
    ) -> None:
        """`stages` has this rank's layers, and `layers` all of the model's that have experts.

        One rank of each pipeline stage `warns` of lean layers.
        """
        self.warns = warns
        self.place, self.stages, self.layers, self.exact = place, stages, layers, exact
        self.links = {layer: link for stage in stages for layer, link in stage.items()}
        self.capacities = Capacities(place.routes, len(layers))
        self.lanes: dict[int, Lanes] = {}
        self.resizes = 0
        self.resize()

    def take_routes(self, routes: Routes) -> None:
        """For another number of tokens, the sizes start afresh, as they would in a resumed run."""
        if routes.tokens != self.place.routes.tokens:
            self.place = self.place._replace(routes=routes)
            for link in self.links.values():
                link.place = self.place
            self.capacities, self.lanes = Capacities(routes, len(self.layers)), {}
            self.resize()

    def resize(self) -> None:
        """Take up the capacities. Layers whose sizes are as they were keep their lanes."""
        self.tables = self.capacities.tables.copy()
        """What the lanes were made from, which is what a load must fit."""
        tables = dict(zip(self.layers, self.tables, strict=True))
        for stage in self.stages:
            keep = [link.keeps_rows for link in stage.values()]
            found = self.place.routes.within_memory([tables[layer] for layer in stage], keep)
            for layer, sizes in zip(stage, found, strict=True):
                if layer not in self.lanes or not _are_alike(sizes, self.lanes[layer].sizes):
                    self.lanes[layer] = lanes_of(sizes, self.place)
        self.resizes += 1  # On every rank, whichever layers it holds.

    def prepare(self, exact: bool) -> None:
        for layer, link in self.links.items():
            link.lanes = None if exact else self.lanes[layer]
            link.demands, link.rows_sent = [], 0

    def take_loads(self) -> Loads:
        return take_loads(self.links, self.layers, self.place)

    def overflowed(self, stats: StepStats) -> bool:
        assert stats.dispatch_loads is not None
        return bool((stats.dispatch_loads > self.tables).any())

    def observe(self, stats: StepStats) -> None:
        assert stats.dispatch_loads is not None
        # Scores that are not numbers send every token to the first experts.
        follows = math.isfinite(stats.loss) and not self.exact
        if follows and self.capacities.follow(stats.dispatch_loads.astype(np.int64)):
            self.resize()
        if self.warns and any(link.has_been_lean for link in self.links.values()):
            self.warns = False
            say_once(
                "note: Routing is so uneven that some layers send their tokens again in backward, "
                "which is slower. Balance the load, or raise parallelism.expert_capacity_factor to "
                "give them more memory."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"exact_steps_left": 0, "dispatch_capacities": self.capacities.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.capacities.load_state_dict(state["dispatch_capacities"])
        self.resize()


def _are_alike(a: Sizes, b: Sizes) -> bool:
    return (a.rounds, a.is_lean) == (b.rounds, b.is_lean) and np.array_equal(a.table, b.table)


@dataclass
class PlainPolicy:
    """For layout-invariant dispatch, whose room is fixed, and for jobs that need no room.

    Exact steps also report whether they would have overflowed. So a run that keeps overflowing
    stays exact, at one pass a step, until `CALM_STEPS` steps in a row would have fitted.
    """

    dispatchers: Sequence[PairDispatcher] = ()
    always_exact: bool = False
    exact_steps_left: int = 0
    resizes: int = 0

    @property
    def exact(self) -> bool:
        return self.always_exact or self.exact_steps_left > 0

    def prepare(self, exact: bool) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.is_exact = exact

    def take_loads(self) -> None:
        return None

    def overflowed(self, stats: StepStats) -> bool:
        return bool(stats.overflow.any())

    def observe(self, stats: StepStats) -> None:
        left = self.exact_steps_left
        self.exact_steps_left = CALM_STEPS if self.overflowed(stats) else max(0, left - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"exact_steps_left": self.exact_steps_left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.exact_steps_left = state["exact_steps_left"]
