"""Rank 0 of a job of any size, alone on the dry GPU, where NCCL without values needs no peers."""

import contextlib
import gc
import os
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.jobs import random_batch
from titanlite.models import resolve
from titanlite.parallel import expert
from titanlite.parallel.layout import plan_layout
from titanlite.parallel.world import World
from titanlite.train import allocator
from titanlite.train.device import determinism, manual_gc
from titanlite.train.step import train_step
from titanlite.train.trainee import build_trainee


@contextlib.contextmanager
def first_rank(config, ranks):
    """Yield the trainee, and a function that takes one step."""
    layout = plan_layout(config, resolve(config.model)[1], ranks)
    torch.cuda.set_device(0)
    allocator.prefer_expandable_segments()
    # Past this many ranks, NCCL's set-up would need a word from some of the others.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks + 1)
    dist.init_process_group("nccl", rank=0, world_size=ranks, store=dist.HashStore())
    gc.collect()
    torch.cuda.empty_cache()  # Of an earlier trainee's streams.
    try:
        with (
            mock.patch.object(World, "new_patient_group"),
            mock.patch.object(World, "gather", lambda _, value: [value] * ranks),
            determinism(config.debug),
            manual_gc(),
        ):
            trainee = build_trainee(
                config, World(layout, torch.device("cuda", 0)), initialise=False
            )
            batch = random_batch(config, trainee.world, 1)
            yield trainee, lambda: train_step(trainee, batch, 1e-5, {})
    finally:
        dist.destroy_process_group()


def peak_of(step):
    """The allocator's peak in a step after the first. An earlier trainee must not be alive."""
    step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


@contextlib.contextmanager
def overloaded(trainee, tokens, load):
    """Steps use exact dispatch, and this rank's experts get `load` times their share in every layer."""
    shape, peers = trainee.model.shape, trainee.world.layout.expert
    rows, pairs = expert.visit_chance(shape, peers) * tokens, tokens * shape.top_k / peers
    sizes = torch.tensor([[rows, pairs], [min(tokens, load * rows), load * pairs]]).int()
    exchange = expert.exchange_sizes

    def exchange_these(*args):
        return sizes[:, None].expand_as(exchange(*args))

    with (
        mock.patch.object(expert, "exchange_sizes", exchange_these),
        mock.patch.object(trainee.dispatch, "always_exact", True),
    ):
        yield
