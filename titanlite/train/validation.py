"""The loss on held-out text. It changes nothing that training uses."""

import math

import numpy as np
import torch
import torch.distributed as dist

from titanlite.data.loader import Batch
from titanlite.errors import UserError
from titanlite.ops.exact_sums import DIGIT_PLACES, from_digits, to_digits
from titanlite.train.batches import BatchSource
from titanlite.train.faults import Faults
from titanlite.train.passes import inputs
from titanlite.train.state import TrainState


@torch.no_grad()
def validate(state: TrainState, batches: BatchSource, faults: Faults) -> dict[str, float]:
    """Return nothing if some rank cannot read its rows. `faults` then has the reason."""
    world, text = state.world, batches.held_out
    assert text is not None
    size = state.job.config.validation.local_batch_size
    is_exact = state.job.config.debug.layout_invariant
    loss = torch.zeros(
        len(DIGIT_PLACES) if is_exact else 1, dtype=torch.float64, device=world.device
    )
    tokens = text_bytes = 0
    unreadable = None
    state.runner.set_training(False)
    for first in range(0, text.rows, size * world.layout.data):
        first += world.data_rank * size
        try:
            part = text.microbatch(range(first, first + size), batches.eos)
        except UserError as error:  # Padding keeps this rank in step with the others.
            part = text.microbatch(range(text.rows, text.rows + size), batches.eos)
            unreadable = unreadable or error
        summed = Batch([part], rows=1, tokens=1)
        number = first // size
        share = state.runner.evaluate(inputs(state, part, summed, number))
        loss += to_digits(share) if is_exact else share
        if world.sequence_rank or world.pipeline_rank:
            continue  # Another rank counts these rows' tokens.
        labels = part.labels[part.labels >= 0].numpy()
        tokens += len(labels)
        text_bytes += batches.tokenizer.byte_count(labels) if batches.tokenizer_fits else 0
    state.runner.set_training(True)
    state.runner.reshard()

    sums = torch.cat([loss, loss.new_tensor([tokens, text_bytes])])
    dist.all_reduce(sums)
    *digits, all_tokens, all_bytes = sums.tolist()
    nats = float(from_digits(np.array(digits))) if is_exact else digits[0]
    world.stopwatch.take()  # This time is not a part of any step.
    if any(world.gather(unreadable is not None)):
        faults.share(unreadable)
        return {}
    result = {"validation_loss": nats / all_tokens}
    if all_bytes:
        result["validation_bits_per_byte"] = nats / math.log(2) / all_bytes
    return result
