"""Rank 0 of a job of any size, alone on the dry GPU, where NCCL without values needs no peers."""

import contextlib
import gc
import os
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.jobs import random_batch
from titanlite.ops.devices import capability_of
from titanlite.parallel.experts import loads
from titanlite.parallel.experts.capacities import Capacities
from titanlite.parallel.mesh import World
from titanlite.runtime import allocator
from titanlite.runtime.device import determinism, manual_gc
from titanlite.train.job import resolve_job
from titanlite.train.state import build_state
from titanlite.train.step import train_step
from titanlite.train.step_graph import step_graph_of


@contextlib.contextmanager
def first_rank(config, ranks, keeps=()):
    """Yield the state, and a function that takes one step."""
    device = torch.device("cuda", 0)
    job = resolve_job(config, ranks, capability_of(device)).keeping(keeps)
    torch.cuda.set_device(0)
    allocator.prefer_expandable_segments()
    # Past this many ranks, NCCL's set-up would need a word from some of the others.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks + 1)
    dist.init_process_group("nccl", rank=0, world_size=ranks, store=dist.HashStore())
    gc.collect()
    torch.cuda.empty_cache()  # An earlier state's streams have caches of their own.
    try:
        with (
            mock.patch.object(World, "new_patient_group"),
            mock.patch.object(World, "gather", lambda _, value: [value] * ranks),
            # Loads read as zero here, so capacities stay at expert_capacity_factor.
            mock.patch.object(Capacities, "follow", return_value=False),
            determinism(config.debug),
            manual_gc(),
        ):
            state = build_state(job, World(job.layout, device), initialise=lambda name: False)
            batch = random_batch(config, state.world, 1)
            graph = step_graph_of(state)
            yield state, lambda: train_step(state, batch, 1e-5, {}, graph)
            if graph:
                graph.release()
    finally:
        dist.destroy_process_group()


def peak_of(step):
    """The allocator's peak in a step after the first. An earlier state must not be alive."""
    step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


@contextlib.contextmanager
def overloaded(state, load):
    """Steps use exact dispatch, and find `load` times an even load on every rank in every layer."""
    table, read = state.job.routes.room(load), loads._exact_table
    with (
        mock.patch.object(loads, "_exact_table", lambda *given: read(*given) + table),
        mock.patch.object(state.dispatch, "exact", True),
    ):
        yield
