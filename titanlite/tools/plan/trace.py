"""Traces one rank's real training step. Nothing here knows what a model is made of."""

import collections
import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.models import resolve
from titanlite.ops.kernels import Kernels
from titanlite.parallel.apply import Rehearsal
from titanlite.parallel.layout import Layout, plan_batching
from titanlite.parallel.shards import local
from titanlite.parallel.world import World
from titanlite.tools.plan import fusion
from titanlite.tools.plan.meter import Meter, Usage, fake_ranks
from titanlite.tools.plan.replay import Replayer
from titanlite.train.device import manual_gc
from titanlite.train.step import forward_backward
from titanlite.train.trainee import Trainee, build_trainee


def trace(config: Config, layout: Layout, rank: int, kernels: Kernels, offload: bool) -> Usage:
    """Return the rank's peak memory, and its work in a whole step. Needs no process group yet."""
    changes = {
        "compile.backend": fusion.BACKEND,
        "parallelism.expert_dispatch": "static",  # Exact dispatch has no sizes to trace.
        "debug.deterministic": False,
    }
    config = keys.updated(config, changes)
    kernels = dataclasses.replace(
        kernels,
        experts_compiler=fusion.BACKEND if kernels.experts_compiler else "",
        loss_compiler=fusion.BACKEND if kernels.loss_compiler else "",
    )
    shape, batching, seq_len = (
        resolve(config.model)[1],
        plan_batching(config, layout),
        config.training.seq_len,
    )
    meter = Meter(pairs=batching.microbatch * seq_len // layout.sequence * shape.top_k)
    rows = np.zeros((batching.microbatch, seq_len + 1), np.int64)
    microbatch = to_microbatch(rows, eos=1 if shape.mask_documents else None)
    batch = Batch([microbatch] * batching.per_round, batching.rows, batching.rows * seq_len)
    rounds = batching.accumulation // batching.per_round

    with fake_ranks(rank, layout.ranks), manual_gc(), _quiet():
        world = World(layout, torch.device("cpu"))
        with meter:
            with meter.allocating("weights"), _SharedChunks():
                trainee = build_trainee(
                    config, world, rehearsal=Rehearsal(kernels, Replayer(meter).wrap)
                )
            for moment in (
                *trainee.optimizer.exp_avg.values(),
                *trainee.optimizer.exp_avg_sq.values(),
            ):
                meter.relabel(local(moment), "optimizer")
            if offload:
                _leave_out_host(meter, trainee)
            gc.collect(1)
            meter.usage = Usage()
            # From the second round on, the earlier ones' gradients are there from the start.
            for _ in range(min(rounds, 2)):
                meter.usage.work.clear()
                forward_backward(trainee, batch, {})
            each_round = meter.usage.work.copy()
            # What a step does once, such as the report's all-reduce, is what no microbatch leaves.
            meter.usage.work.clear()
            forward_backward(trainee, batch._replace(microbatches=[]), {})
            once = meter.usage.work.copy()
            if not offload:
                trainee.optimizer.step(1.0, 1.0)
    work = collections.Counter(
        {key: (n - once[key]) * rounds + once[key] for key, n in each_round.items()}
    )
    set_apart = 0 if offload else _set_apart(meter.usage, trainee)
    return dataclasses.replace(meter.usage, work=work, set_apart=set_apart)


def _set_apart(usage: Usage, trainee: Trainee) -> int:
    """The allocator has a cache for each stream, so activations never reuse gradients' memory."""
    weights = trainee.optimizer.parameters.values()
    reduced = sum(local(weight).nbytes for weight in weights if isinstance(weight, DTensor))
    return max(0, usage.peak_without_gradients + reduced - usage.peak)


def _leave_out_host(meter: Meter, trainee: Trainee) -> None:
    """Shards live on the host. Gathered weights, and gradients until they are reduced, do not."""
    optimizer = trainee.optimizer
    moments = *optimizer.exp_avg.values(), *optimizer.exp_avg_sq.values()
    for tensor in (*trainee.model.parameters(), *moments):
        meter.release(local(tensor))
    for weight in optimizer.parameters.values():
        weight.register_post_accumulate_grad_hook(lambda weight: meter.release(local(weight.grad)))


class _SharedChunks(TorchFunctionMode):
    """FSDP cuts each weight into a piece for every rank, so a plan would slow with their number.

    On the meta device, pieces of one size can all be the same tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.chunk or len(args) != 2 or not args[0].is_meta or not args[0].numel():
            return func(*args, **kwargs)
        (whole, count), dim = args, kwargs.get("dim", 0)
        size = -(-whole.shape[dim] // count)
        full, rest = divmod(whole.shape[dim], size)
        pieces = [whole.narrow(dim, 0, size)] * full + [whole.narrow(dim, 0, rest)] * (rest > 0)
        return pieces + [whole.narrow(dim, 0, 0)] * (count - len(pieces))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
