"""One training step. Forward and backward never wait for the host; it is read once, after them."""

import dataclasses
from collections.abc import Mapping

import torch

from titanlite.data.loader import Batch, Microbatch
from titanlite.nn.context import Context, Inputs, Tally
from titanlite.train.measure import Measured, measure
from titanlite.train.report import Report
from titanlite.train.trainee import Trainee


def train_step(trainee: Trainee, batch: Batch, lr: float, notes: Mapping[str, float]) -> Report:
    """Train on `batch`. `notes` are this rank's host values, which all ranks get back."""
    exact = trainee.dispatch.exact
    measured = forward_backward(trainee, batch, notes, exact)
    report = measured.read()
    trainee.dispatch.observe(report.overflowed)
    replayed = report.overflowed and not exact
    if replayed:  # Some tokens missed their experts. That pass has changed nothing but gradients.
        trainee.optimizer.zero_grad()
        measured = forward_backward(trainee, batch, notes, exact_dispatch=True)
        report = measured.read()
    skipped = trainee.guard.objection(report)
    if not skipped:
        update(trainee, measured, lr, min(1.0, trainee.max_norm / (report.grad_norm + 1e-6)))
    trainee.optimizer.zero_grad()
    return dataclasses.replace(
        report, skipped=skipped, exact_dispatch=exact or replayed, replayed=replayed
    )


def forward_backward(
    trainee: Trainee, batch: Batch, notes: Mapping[str, float], exact_dispatch: bool = False
) -> Measured:
    """Leave the step's reduced gradients on the parameters, and its numbers on the device."""
    tally = Tally()
    microbatches = [
        inputs(trainee, part, batch, tally, exact_dispatch) for part in batch.microbatches
    ]
    return measure(trainee, trainee.runner.train(microbatches), tally, notes)


def update(trainee: Trainee, measured: Measured, lr: float, gradient_scale: float) -> None:
    trainee.optimizer.step(lr, gradient_scale)
    for layer, router in trainee.model.routers.items():
        router.rebalance(measured.counts(layer))


def inputs(
    trainee: Trainee, part: Microbatch, batch: Batch, tally: Tally, exact_dispatch: bool
) -> Inputs:
    """This rank's tokens of a microbatch, on its device."""
    world = trainee.world
    tokens, labels, positions, documents = part.to(world.device)
    if positions is None:
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    # Sums are weighted by the whole step's size, so no way of splitting it changes the gradient.
    weights = 1 / batch.tokens, 1 / batch.rows
    context = Context(
        trainee.kernels, world.own_positions(positions), documents, *weights, tally, exact_dispatch
    )
    return Inputs(world.own_tokens(tokens), world.own_tokens(labels), context)
