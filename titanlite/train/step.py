"""One training step. Forward and backward never wait for the host; it is read once, after them."""

import contextlib
import dataclasses
from collections.abc import Mapping

from titanlite.data.loader import Batch
from titanlite.metrics.device_stats import DeviceStats
from titanlite.metrics.step_stats import StepStats
from titanlite.train.passes import forward_backward, rebalance
from titanlite.train.state import TrainState
from titanlite.train.step_graph import StepGraph


def train_step(
    state: TrainState,
    batch: Batch,
    lr: float,
    notes: Mapping[str, float],
    graph: StepGraph | None = None,
) -> StepStats:
    """Train on `batch`. `notes` are this rank's host values, which all ranks get back."""
    exact = state.dispatch.exact
    if graph:
        on_device, stats = graph.run(batch, notes)
    else:
        on_device = forward_backward(state, batch, notes, exact)
        stats = on_device.read()
    replayed = not exact and state.dispatch.overflowed(stats)
    if replayed:  # Some tokens missed their experts. That pass has changed nothing but gradients.
        state.optimizer.zero_grad()
        if graph:
            graph.release()
        on_device = forward_backward(state, batch, notes, exact_dispatch=True)
        stats = on_device.read()
    resizes = state.dispatch.resizes
    state.dispatch.observe(stats)
    stats = dataclasses.replace(stats, resized=state.dispatch.resizes > resizes)
    skipped = state.skip_policy.skip_reason(
        stats.loss, stats.grad_norm, stats.grad_norms, stats.out_of_range
    )
    recorded = state.watch.why_recorded(batch.step, stats, bool(skipped))
    with state.weight_norms.around_update() if recorded else contextlib.nullcontext():
        if not skipped:
            clip = min(1.0, state.job.config.training.max_norm / (stats.grad_norm + 1e-6))
            update(state, on_device, batch.step, lr, clip, graph)
    state.optimizer.zero_grad()
    return dataclasses.replace(
        stats,
        skipped=skipped,
        recorded=recorded,
        exact_dispatch=exact or replayed,
        replayed=replayed,
    )


def update(
    state: TrainState,
    stats: DeviceStats,
    step: int,
    lr: float,
    clip: float,
    graph: StepGraph | None = None,
) -> None:
    state.callbacks.call("before_update", step)
    state.optimizer.step(lr, clip)
    if state.qk_clip:
        state.qk_clip.apply(stats.attention_peaks())
    if graph and graph.recording:
        graph.recording.rebalance()
    else:
        rebalance(state, stats)
    state.callbacks.call("after_update", step)
