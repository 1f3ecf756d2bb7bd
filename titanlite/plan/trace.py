"""Traces one rank's real training step. Nothing here knows what a model is made of."""

import collections
import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor

from titanlite import torch_private
from titanlite.checkpoint.stateful import Stateful, split
from titanlite.data.loader import Batch, to_microbatch
from titanlite.parallel.casting import Copies
from titanlite.parallel.experts.lanes import lanes_of
from titanlite.parallel.experts.sizes import Sizes
from titanlite.parallel.fsdp import is_under_fsdp
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.plan import fusion
from titanlite.plan.counts import FLOPS, Transfer
from titanlite.plan.fake_job import fake_kernels, fake_world
from titanlite.plan.meter import Meter, Usage
from titanlite.plan.repeat import Repeater
from titanlite.plan.terms import InFlightMeter
from titanlite.runtime.device import manual_gc
from titanlite.train import model_setup
from titanlite.train.dispatch_policy import CapacityPolicy
from titanlite.train.job import Job
from titanlite.train.passes import forward_backward
from titanlite.train.state import TrainState, state_of


def trace(job: Job, rank: int) -> Usage:
    """Return the rank's peak memory, and its work in a whole step. It needs no process group."""
    offloads, job = job.offloads, _traceable(job)
    batching, seq_len = job.batching, job.seq_len
    pairs = batching.microbatch * seq_len // job.layout.sequence * job.model.top_k
    is_invariant = job.config.debug.layout_invariant
    if is_invariant:  # The experts run once for each rank that sends them rows.
        pairs //= job.layout.expert
    rows = np.zeros((batching.microbatch, seq_len + 1), np.int64)
    microbatch = to_microbatch(rows, eos=1 if job.model.mask_documents else None)
    batch = Batch([microbatch] * batching.per_round, batching.rows, batching.rows * seq_len)

    with fake_world(job.layout, rank) as world, fake_kernels(job.target), manual_gc(), _quiet():
        meter = (InFlightMeter if is_invariant else Meter)(pairs, _purposes(world))
        with meter, _fsdp_labelled(meter):
            state = _build(job, world, meter)
            if offloads:
                _leave_out_host(meter, state)
            rounds = batching.accumulation // batching.per_round
            usage = _step(meter, state, batch, min(rounds, 2), offloads)
            if isinstance(state.dispatch, CapacityPolicy):
                _fill_dispatch(state.dispatch)
                usage.at_bound = _step(meter, state, batch, min(rounds, 2), offloads)
    return with_rounds(usage, rounds)


def _step(meter: Meter, state: TrainState, batch: Batch, rounds: int, offloads: bool) -> Usage:
    state.optimizer.zero_grad()
    gc.collect(1)
    meter.usage = Usage(between_steps=meter.in_use())
    work, round_work = _run_rounds(meter, state, batch, rounds)
    if not offloads or state.job.config.optimizer.name == "Muon":  # Its matmuls run on the card.
        work += _update(meter, state)
    weights = sum(map(_whole_bytes, state.optimizer.parameters.values()))
    kept = sum(map(_whole_bytes, _kept_between_steps(state)))
    return dataclasses.replace(
        meter.usage,
        work=work,
        rounds=rounds,
        round_work=round_work,
        set_apart=0 if offloads else _set_apart(meter.usage, state),
        state_per_weight=kept / weights if weights else 0.0,
    )


def _update(meter: Meter, state: TrainState) -> collections.Counter[Any]:
    """Return the update's work."""
    passes, before, meter.usage = meter.usage, meter.in_use(), Usage()
    with meter.allocating("workspace"):
        state.optimizer.step(1.0, 1.0)
    update, meter.usage = meter.usage, passes
    passes.update = max(0, update.peak - before)
    passes.peak_without_gradients = max(
        passes.peak_without_gradients, update.peak_without_gradients
    )
    if update.peak > passes.peak:
        passes.peak, passes.parts = update.peak, update.parts
    passes.update_flops = update.work[FLOPS]
    return collections.Counter(
        {
            k._replace(kind="optimizer") if isinstance(k, Transfer) else k: n
            for k, n in update.work.items()
        }
    )


def _traceable(job: Job) -> Job:
    changes = {
        "compile.backend": fusion.BACKEND,
        "parallelism.expert_dispatch": "static",  # Exact dispatch has no sizes to trace.
        "debug.deterministic": False,
        "training.enable_cpu_offload": False,  # `_leave_out_host` stands for it.
    }
    kernels = job.kernels
    for op in ("experts", "loss"):
        if getattr(kernels, f"{op}_compiler"):
            kernels = kernels.compiling(op, fusion.BACKEND)
    return job.updated(changes).with_kernels(kernels)


def _purposes(world: World) -> dict[str, str]:
    tensor = world.tensor_mesh and world.tensor_mesh.get_group()
    groups: dict[str, Any] = {"tensor": tensor, "pipeline": world.pipeline_ends}
    return {g.group_name: purpose for purpose, g in groups.items() if hasattr(g, "group_name")}


@contextlib.contextmanager
def _fsdp_labelled(meter: Meter) -> Iterator[None]:
    group, phases = torch_private.fsdp_phases()
    labelled: dict[str, Any] = {
        name: meter.labelled("gathered weights" if gathers else "gradients", getattr(group, name))
        for name, gathers in phases.items()
    }
    casting = meter.labelled("gathered weights", Copies.__init__)
    with mock.patch.multiple(group, **labelled), mock.patch.object(Copies, "__init__", casting):
        yield


def _build(job: Job, world: World, meter: Meter) -> TrainState:
    transforms = list(model_setup.TRANSFORMS)
    transforms.insert(transforms.index(model_setup.time_blocks), Repeater(meter).apply)
    with meter.allocating("weights"):
        state = state_of(model_setup.set_up_model(job, world, transforms))
    state.optimizer.create_state()
    state.callbacks.create()
    for tensor in _kept_between_steps(state):
        meter.relabel(local(tensor), "optimizer")
    for owner, method in ((state.model.output, "forward"), (state.collector, "collect")):
        if owner is not None:
            setattr(owner, method, meter.labelled("workspace", getattr(owner, method)))
    if sums := state.runner.exact_sums:
        for method in ("take", "finish"):
            setattr(sums, method, meter.labelled("gradients", getattr(sums, method)))
    return state


def _fill_dispatch(policy: CapacityPolicy) -> None:
    """Layers keep most if the first is at the limit. Any may work at it, so the last ones do."""
    routes = policy.place.routes
    for stage in policy.stages:
        keeping = [layer for layer, link in stage.items() if link.keeps_rows]
        others = [layer for layer in stage if layer not in keeping]
        for layer in stage:
            is_fullest = layer in (*keeping[:1], *keeping[-1:], *others[-1:])
            table = routes.room(routes.limit if is_fullest else routes.budget)
            policy.lanes[layer] = lanes_of(Sizes(table), policy.place)


def _kept_between_steps(state: TrainState) -> list[Tensor]:
    parts: list[Stateful] = [state.optimizer, *state.callbacks.states().values()]
    return [tensor for part in parts for tensor in split(part.state_dict())[0].values()]


def _whole_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _run_rounds(
    meter: Meter, state: TrainState, batch: Batch, rounds: int
) -> tuple[collections.Counter[Any], collections.Counter[Any]]:
    """Return the work of running `batch` once or twice, and what the second round adds."""
    # From the second round on, the earlier ones' gradients are there, and each does the same work.
    work = []
    for count in range(1, rounds + 1):
        state.optimizer.zero_grad()
        meter.usage.work.clear()
        forward_backward(state, batch._replace(microbatches=batch.microbatches * count), {})
        work.append(meter.usage.work.copy())
    first, both = work[0], work[-1]
    return both, collections.Counter({key: n - first[key] for key, n in both.items()})


def with_rounds(usage: Usage, rounds: int) -> Usage:
    """From two rounds on, more of them need no more memory."""
    more = {key: n * (rounds - usage.rounds) for key, n in usage.round_work.items()}
    work = usage.work.copy()
    work.update(more)
    return dataclasses.replace(usage, work=work, rounds=rounds)


def _set_apart(usage: Usage, state: TrainState) -> int:
    """The allocator has a cache for each stream, so activations never reuse gradients' memory."""
    if state.runner.exact_sums:  # Its totals are on the main stream, and FSDP reduces nothing.
        return 0
    weights = state.optimizer.parameters.values()
    reduced = sum(local(weight).nbytes for weight in weights if is_under_fsdp(weight))
    if "gradients" in state.job.keeps:  # Those at the peak are whole ones, on the main stream.
        return reduced
    return max(0, usage.peak_without_gradients + reduced - usage.peak)


def _leave_out_host(meter: Meter, state: TrainState) -> None:
    """Shards live on the host. Gathered weights, and gradients until they are reduced, do not."""
    for tensor in (*state.model.parameters(), *_kept_between_steps(state)):
        meter.release(local(tensor))
    for weight in state.optimizer.parameters.values():
        weight.register_post_accumulate_grad_hook(lambda weight: meter.release(local(weight.grad)))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
