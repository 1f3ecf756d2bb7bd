"""The loss on held-out text. It changes nothing that training uses."""

import math

import torch
import torch.distributed as dist

from titanlite.data.loader import Batch
from titanlite.nn.context import Tally
from titanlite.train.feed import Feed
from titanlite.train.step import inputs
from titanlite.train.trainee import Trainee


@torch.no_grad()
def validate(trainee: Trainee, feed: Feed, batch_size: int) -> dict[str, float]:
    world, text = trainee.world, feed.held_out
    assert text is not None
    loss = torch.zeros((), dtype=torch.float64, device=world.device)
    tokens = text_bytes = 0
    for first in range(0, text.rows, batch_size * world.layout.data):
        first += world.data_rank * batch_size
        part = text.microbatch(range(first, first + batch_size), feed.eos)
        summed = Batch([part], rows=1, tokens=1)
        loss += trainee.runner.evaluate(inputs(trainee, part, summed, Tally(), exact_dispatch=True))
        if world.sequence_rank or world.pipeline_rank:
            continue  # Another rank counts these rows' tokens.
        labels = part.labels[part.labels >= 0].numpy()
        tokens += len(labels)
        text_bytes += feed.tokenizer.byte_count(labels) if feed.tokenizer_fits else 0
    trainee.runner.reshard()

    sums = torch.stack([loss, loss.new_tensor(tokens), loss.new_tensor(text_bytes)])
    dist.all_reduce(sums)
    nats, all_tokens, all_bytes = sums.tolist()
    world.stopwatch.take()  # Not a part of any step.
    result = {"validation_loss": nats / all_tokens}
    return result | (
        {"validation_bits_per_byte": nats / math.log(2) / all_bytes} if all_bytes else {}
    )
