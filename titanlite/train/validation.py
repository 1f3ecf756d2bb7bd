"""The losses on held-out text, and the scores of tasks. They change nothing that training uses."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from titanlite.data.choices import Choices
from titanlite.data.held_out import HeldOut
from titanlite.data.loader import Batch
from titanlite.errors import UserError
from titanlite.ops.exact_sums import DIGIT_PLACES, from_digits, to_digits
from titanlite.train.batches import BatchSource
from titanlite.train.faults import Faults
from titanlite.train.passes import inputs
from titanlite.train.state import TrainState


class _Measured(NamedTuple):
    nats: float
    by_row: np.ndarray
    """[3, rows]: each row's nats, tokens and bytes."""

    def losses(self, suffix: str = "") -> Iterator[tuple[str, float]]:
        _, tokens, text_bytes = self.by_row.sum(1).tolist()
        if tokens:
            yield f"validation_loss{suffix}", self.nats / tokens
        if text_bytes:
            yield f"validation_bits_per_byte{suffix}", self.nats / math.log(2) / text_bytes

    def of_rows(self, start: int, stop: int) -> "_Measured":
        return _Measured(math.fsum(self.by_row[0, start:stop]), self.by_row[:, start:stop])


def validate(state: TrainState, batches: BatchSource, faults: Faults) -> dict[str, float]:
    """Return nothing if some rank cannot read its rows. `faults` then has the reason."""
    data, world = batches.validation, state.world
    assert data is not None
    unreadable: list[UserError] = []
    state.runner.set_training(False)
    main = _measure(state, batches, data.main, unreadable) if data.main else None
    sets = {name: _measure(state, batches, text, unreadable) for name, text in data.sets.items()}
    tasks = {name: _measure(state, batches, task, unreadable) for name, task in data.tasks.items()}
    state.runner.set_training(True)
    state.runner.reshard()
    world.stopwatch.take()  # This time is not a part of any step.
    if any(world.gather(bool(unreadable))):
        faults.share(next(iter(unreadable), None))
        return {}

    if main and data.main:
        bounds = zip(data.part_names, data.main.starts, data.main.starts[1:], strict=False)
        sets = {name: main.of_rows(start, stop) for name, start, stop in bounds} | sets
    elif sets:
        by_row = np.concatenate([each.by_row for each in sets.values()], 1)
        main = _Measured(math.fsum(each.nats for each in sets.values()), by_row)
    result = dict(main.losses()) if main else {}
    for name, measured in sets.items():
        result.update(measured.losses(f"/{name}"))
    for name, measured in tasks.items():
        scores = data.tasks[name].scores(measured.by_row[0])
        result |= {f"validation_{score}/{name}": value for score, value in scores.items()}
    return result


@torch.no_grad()
def _measure(
    state: TrainState, batches: BatchSource, text: HeldOut | Choices, unreadable: list[UserError]
) -> _Measured:
    world, size = state.world, state.job.config.validation.local_batch_size
    is_exact, in_a_pass = state.job.config.debug.layout_invariant, size * world.layout.data
    rows = in_a_pass * math.ceil(text.rows / in_a_pass)
    digits = len(DIGIT_PLACES) if is_exact else 1
    loss, nats = torch.zeros(digits + rows, dtype=torch.float64, device=world.device).split(
        [digits, rows]
    )
    counts = np.zeros((2, rows))
    for start in range(0, text.rows, in_a_pass):
        first = start + world.data_rank * size
        # Under layout invariance a row's padding must not depend on the rows of other ranks.
        longest = 0 if is_exact else start
        try:
            part = text.microbatch(range(first, first + size), batches.eos, longest)
        except UserError as error:  # Padding keeps this rank in step with the others.
            part = text.microbatch(range(text.rows, text.rows + size), batches.eos, longest)
            unreadable.append(error)
        given = inputs(state, part, Batch([part], rows=1, tokens=1), first // size)
        share = state.runner.evaluate(given)
        loss += to_digits(share) if is_exact else share
        if (by_token := given.context.outputs.token_losses) is not None:
            nats[first : first + size] = by_token.sum(1, dtype=torch.float64)
        if world.sequence_rank or world.pipeline_rank:
            continue  # Another rank counts these rows' tokens.
        for number, labels in enumerate(part.labels.numpy(), first):
            labels = labels[labels >= 0]
            text_bytes = batches.tokenizer.byte_count(labels) if batches.tokenizer_fits else 0
            counts[:, number] = len(labels), text_bytes

    sums = torch.cat([loss, nats, torch.from_numpy(counts).flatten().to(world.device)])
    dist.all_reduce(sums)
    total, by_row = np.split(sums.cpu().numpy(), [digits])
    return _Measured(float(from_digits(total) if is_exact else total[0]), by_row.reshape(3, rows))
