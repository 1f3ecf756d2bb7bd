"""One training step. Forward and backward never wait for the host; it is read once, after them."""

import dataclasses
from collections.abc import Mapping

import torch

from titanlite.data.loader import Batch, Microbatch
from titanlite.metrics.device_stats import DeviceStats
from titanlite.metrics.step_stats import StepStats
from titanlite.nn.context import ForwardContext, Inputs
from titanlite.nn.init import seed_of
from titanlite.runtime.device import seed_generators
from titanlite.train.state import TrainState


def train_step(state: TrainState, batch: Batch, lr: float, notes: Mapping[str, float]) -> StepStats:
    """Train on `batch`. `notes` are this rank's host values, which all ranks get back."""
    exact = state.dispatch.exact
    on_device = forward_backward(state, batch, notes, exact)
    stats = on_device.read()
    replayed = not exact and state.dispatch.overflowed(stats)
    if replayed:  # Some tokens missed their experts. That pass has changed nothing but gradients.
        state.optimizer.zero_grad()
        on_device = forward_backward(state, batch, notes, exact_dispatch=True)
        stats = on_device.read()
    state.dispatch.observe(stats)
    skipped = state.skip_policy.skip_reason(
        stats.loss, stats.grad_norm, stats.grad_norms, stats.out_of_range
    )
    if not skipped:
        clip = min(1.0, state.job.config.training.max_norm / (stats.grad_norm + 1e-6))
        update(state, on_device, batch.step, lr, clip)
    state.optimizer.zero_grad()
    return dataclasses.replace(
        stats, skipped=skipped, exact_dispatch=exact or replayed, replayed=replayed
    )


def forward_backward(
    state: TrainState, batch: Batch, notes: Mapping[str, float], exact_dispatch: bool = False
) -> DeviceStats:
    """Leave the step's reduced gradients on the parameters, and its numbers on the device."""
    # Dropout then depends on no earlier step, so a checkpoint needs no generator's state.
    key = f"{state.job.config.debug.seed}/step {batch.step}/rank {state.world.rank}"
    seed_generators(state.world.device, seed_of(key))
    numbered = enumerate(batch.microbatches, state.world.data_rank * len(batch.microbatches))
    microbatches = [inputs(state, part, batch, number) for number, part in numbered]
    state.dispatch.prepare(exact_dispatch)
    with state.buffers.unchanged():
        loss = state.runner.train(microbatches)
    outputs = [each.context.outputs for each in microbatches]
    return state.collector.collect(loss, outputs, notes, state.dispatch.take_loads())


def update(state: TrainState, stats: DeviceStats, step: int, lr: float, clip: float) -> None:
    state.callbacks.call("before_update", step)
    state.optimizer.step(lr, clip)
    load = stats.expert_load()
    for layer, router in state.model.routers.items():
        router.rebalance(load[layer])
    state.callbacks.call("after_update", step)


def inputs(state: TrainState, part: Microbatch, batch: Batch, number: int = 0) -> Inputs:
    """Return this rank's tokens of a microbatch, on its device. `number` counts over all ranks."""
    world, kernels, seed = state.world, state.job.kernels, state.job.config.debug.seed
    tokens, labels, positions, documents = part.to(world.device)
    if positions is None:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    context = ForwardContext(
        kernels=kernels,
        positions=world.own_positions(positions),
        documents=documents,
        # Sums are weighted by the whole step's size, so no way of splitting it changes the gradient.
        token_weight=1 / batch.tokens,
        row_weight=1 / batch.rows,
        seed_key=f"{seed}/step {batch.step}/microbatch {number}/part {world.sequence_rank}",
    )
    return Inputs(world.own_tokens(tokens), world.own_tokens(labels), context)
