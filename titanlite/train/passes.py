"""A step's forward and backward passes. They never wait for the host."""

from collections.abc import Mapping

import torch

from titanlite.data.loader import Batch, Microbatch
from titanlite.metrics import probes
from titanlite.metrics.device_stats import DeviceStats, Notes
from titanlite.nn.context import Ahead, ForwardContext, Inputs
from titanlite.nn.init import seed_of
from titanlite.nn.mtp import shifted
from titanlite.runtime.device import seed_generators
from titanlite.train.label_weights import with_label_weights
from titanlite.train.state import TrainState


def forward_backward(
    state: TrainState, batch: Batch, notes: Mapping[str, float], exact_dispatch: bool = False
) -> DeviceStats:
    """Leave the step's reduced gradients on the parameters, and its numbers on the device."""
    seed_step(state, batch.step)
    return run_passes(state, batch, state.collector.upload(notes), exact_dispatch)


def seed_step(state: TrainState, step: int) -> None:
    """Dropout then depends on no earlier step, so a checkpoint needs no generator's state."""
    key = f"{state.job.config.debug.seed}/step {step}/rank {state.world.rank}"
    seed_generators(state.world.device, seed_of(key))


def run_passes(state: TrainState, batch: Batch, notes: Notes, exact_dispatch: bool) -> DeviceStats:
    """This is what a CUDA graph records, if the batch is already on the device."""
    numbered = enumerate(batch.microbatches, state.world.data_rank * len(batch.microbatches))
    microbatches = [inputs(state, part, batch, number) for number, part in numbered]
    shared = {}
    if batch.has_loss_masks or state.job.model.mtp_layers:
        microbatches, shared["label_counts"] = with_label_weights(
            microbatches, state.world, batch.has_loss_masks
        )
    state.dispatch.prepare(exact_dispatch)
    with state.buffers.unchanged():
        loss = state.runner.train(microbatches)
    outputs = [each.context.outputs for each in microbatches]
    loads = state.dispatch.take_loads()
    state.dispatch.prepare(exact=True)  # Validation and callbacks run the model on other batches.
    if state.qk_clip:
        shared["attention_peaks"] = state.qk_clip.take_peaks(outputs)
    shares = {
        "row_losses": probes.row_losses(microbatches, state.world),
        "weight_squares": state.weight_norms.squares,
    }
    if state.watch.freq:
        shares["residual_squares"] = probes.residual_squares(outputs, state.model)
        shared["peaks"] = probes.peaks(outputs, state.model, state.world)
    return state.collector.collect(loss, outputs, notes, loads, shares, shared)


def rebalance(state: TrainState, stats: DeviceStats) -> None:
    load = stats.expert_load()
    for layer, router in state.model.routers.items():
        router.rebalance(load[layer])
    state.batch_load.observe(load)


def inputs(state: TrainState, part: Microbatch, batch: Batch, number: int = 0) -> Inputs:
    """Return this rank's tokens of a microbatch, on its device. `number` counts over all ranks."""
    world, kernels, seed = state.world, state.job.kernels, state.job.config.debug.seed
    tokens, labels, positions, documents = part.to(world.device)
    # Validation measures the language loss alone.
    depths = range(1, state.job.model.mtp_layers + 1) if torch.is_grad_enabled() else ()
    ahead = [map(world.own_tokens, shifted(tokens, labels, positions, k)) for k in depths]
    if positions is None:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    context = ForwardContext(
        kernels=kernels,
        positions=world.own_positions(positions),
        row_positions=positions if world.layout.context > 1 else None,
        documents=documents,
        # Sums are weighted by the whole step's size, so no way of splitting it changes the gradient.
        token_weight=1 / batch.tokens,
        row_weight=1 / batch.rows,
        ahead=tuple(Ahead(next_tokens, next_labels) for next_tokens, next_labels in ahead),
        seed_key=f"{seed}/step {batch.step}/microbatch {number}/part {world.sequence_rank}",
    )
    return Inputs(world.own_tokens(tokens), world.own_tokens(labels), context)
