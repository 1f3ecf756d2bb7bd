"""`compile.cuda_graphs`: when a step is recorded, checked, replayed and thrown away.

Each decision follows from statistics that all ranks share, so all take it in the same step. A graph
and an ungraphed pass each need the activations' memory, so they never have it at the same time.
"""

import collections
import logging
from collections.abc import Mapping

import numpy as np

from titanlite.data.loader import Batch
from titanlite.metrics.device_stats import DeviceStats
from titanlite.metrics.step_stats import StepStats
from titanlite.runtime.cuda_graph import Recorder
from titanlite.train.graph_obstacle import graph_obstacle
from titanlite.train.passes import forward_backward
from titanlite.train.recording import Recording
from titanlite.train.state import TrainState

log = logging.getLogger(__name__)

CHECKED_BATCHES = 2
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-5, 0.02
"""Some kernels add their gradients in no fixed order."""
LEAST_OFFSETS, SPARE_OFFSETS = 16, 1.5
"""The room for a microbatch's documents: at first, and as a multiple of the most seen."""


class StepGraph:
    def __init__(self, state: TrainState, recorder: Recorder) -> None:
        self.state, self.recorder = state, recorder
        self.recording: Recording | None = None
        self.has_failed = self.is_checked = False
        self.earlier: collections.deque[Batch] = collections.deque(maxlen=CHECKED_BATCHES)
        self.offsets = LEAST_OFFSETS
        """The room for documents, which only grows."""
        self.shapes: object = None
        """What decided the last step's shapes."""

    def run(self, batch: Batch, notes: Mapping[str, float]) -> tuple[DeviceStats, StepStats]:
        """Run the step's passes with static dispatch, and read their statistics."""
        needed = max(
            0 if part.documents is None else len(part.documents) for part in batch.microbatches
        )
        notes = {**notes, "offsets": needed}
        if self.earlier and _size(self.earlier[-1]) != _size(batch):
            self.earlier.clear()
        shapes = self.state.dispatch.resizes, self.offsets, _size(batch)
        # New shapes may need new kernels, which an ungraphed step builds.
        has_same_shapes, self.shapes = shapes == self.shapes, shapes
        if not has_same_shapes:
            self.release()
        elif not (self.recording or self.has_failed):
            self._record(batch, notes)

        if self.recording:
            on_device = self.recording.replay(batch, notes)
            stats = on_device.read()
            if stats.notes["offsets"].max() <= self.offsets:
                return on_device, stats
            del on_device
            self.state.optimizer.zero_grad()
            self.release()
        on_device = forward_backward(self.state, batch, notes)
        stats = on_device.read()
        if (most := stats.notes["offsets"].max()) > self.offsets:
            self.offsets = 1 << int(SPARE_OFFSETS * most).bit_length()
        if not (self.is_checked or self.has_failed):
            self.earlier.append(batch)
        return on_device, stats

    def release(self) -> None:
        """Give the graph's memory back. A later step records it anew."""
        if self.recording:
            self.recording = None
            self.recorder.release()

    def _record(self, batch: Batch, notes: Mapping[str, float]) -> None:
        if self.is_checked:
            self.recording = Recording(self.state, self.recorder, batch, notes, self.offsets)
            return
        if len(self.earlier) < CHECKED_BATCHES:
            return
        expected = []
        with self.recorder.rehearsing():
            for each in self.earlier:
                expected.append(forward_backward(self.state, each, notes).read())
                self.state.optimizer.zero_grad()
        if any(self.state.world.gather(self.recorder.has_drawn_random_numbers())):
            self._give_up("the model draws random numbers, which its backward could not draw again")
            return
        if any(
            self.state.dispatch.overflowed(each) or not np.isfinite(each.grad_norm)
            for each in expected
        ):
            self.recorder.release()  # They would prove nothing, so later batches are taken.
            return
        self.recording = Recording(self.state, self.recorder, batch, notes, self.offsets)
        self._check(expected, notes)

    def _check(self, expected: list[StepStats], notes: Mapping[str, float]) -> None:
        """Replay batches that it was not recorded with, at the weights that gave `expected`."""
        assert self.recording is not None
        differences = []
        for each, wanted in zip(self.earlier, expected, strict=True):
            differences.append(difference(self.recording.replay(each, notes).read(), wanted))
            self.state.optimizer.zero_grad()
        if found := next(filter(None, differences), None):
            self._give_up(f"a replay differs from a plain step: {found}")
        else:
            log.info("CUDA graphs are on. %d replays agreed with plain steps.", len(expected))
            self.is_checked = True

    def _give_up(self, why: str) -> None:
        log.warning("CUDA graphs are turned off, since %s.", why)
        self.has_failed = True
        self.release()


def _size(batch: Batch) -> object:
    return batch.rows, batch.microbatches[0].tokens.shape, batch.has_loss_masks


def difference(replayed: StepStats, plain: StepStats) -> str | None:
    if not np.allclose(replayed.losses, plain.losses, LOSS_TOLERANCE, 0):
        return f"its loss is {replayed.loss:.7g}, and not {plain.loss:.7g}"
    if not np.array_equal(replayed.expert_load, plain.expert_load):
        return "it routes the tokens otherwise"
    is_alike = np.isclose(
        replayed.squares**0.5, plain.squares**0.5, NORM_TOLERANCE, 1e-6 * plain.grad_norm
    )
    if len(plain.checksums):
        is_alike &= replayed.checksums == plain.checksums
    return None if is_alike.all() else f"it gives {plain.names[is_alike.argmin()]} another gradient"


def step_graph_of(state: TrainState) -> StepGraph | None:
    if not state.job.config.compile.cuda_graphs:
        return None
    if obstacle := graph_obstacle(state.job):
        log.warning("compile.cuda_graphs is set, and this job runs without them: %s.", obstacle)
        return None
    return StepGraph(state, Recorder(state.world.device))
