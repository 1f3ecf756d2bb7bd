"""The doctor's checks of `debug.layout_invariant`."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from titanlite.config.load import load_config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.metrics.step_stats import StepStats
from titanlite.models import FAMILIES
from titanlite.ops.adam import AdamStep, Moments, Trained, adam_update, in_whole_vectors
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.devices import capability_of
from titanlite.ops.invariance_checks import experts_problem, sums_problem
from titanlite.parallel.mesh import World
from titanlite.runtime.device import determinism
from titanlite.train.job import Job, resolve_job
from titanlite.train.kernel_choice import with_chosen_kernels
from titanlite.train.state import build_state
from titanlite.train.step import train_step

FAMILY, SEQ_LEN, STEPS, MICROBATCHES_EACH = "gpt_oss", 32, 2, 3


def invariance_checks(world: World) -> Iterator[tuple[str, Callable[[], str | None] | str]]:
    """Yield each check, or the reason why it cannot run here."""
    ranks, experts = world.layout.ranks, FAMILIES[FAMILY].flavors["tiny"].num_experts
    yield "same bits: kernels", functools.partial(_kernels_problem, world)
    sharded = functools.cache(lambda: _steps(_job(world), world, backwards=False))

    def like_sharded(*flags: str) -> Callable[[], str | None]:
        return lambda: _difference(sharded(), _steps(_job(world, *flags), world, backwards=True))

    yield "same bits: order, recomputed", like_sharded("--activation_checkpoint.mode=full")
    degrees = {
        "replicated": ("data_parallel_replicate_degree", ranks),
        "expert parallel": ("expert_parallel_degree", math.gcd(ranks, experts)),
        "pipeline": ("pipeline_parallel_degree", math.gcd(ranks, 2)),
    }
    for name, (key, degree) in degrees.items():
        why_not = "run under torchrun for this" if ranks == 1 else "needs an even number of ranks"
        check = like_sharded(f"--parallelism.{key}={degree}")
        yield f"same bits: {name}", check if degree > 1 else why_not


def _job(world: World, *flags: str) -> Job:
    ranks = world.layout.ranks
    rows = (
        "--training.local_batch_size=1",
        f"--training.global_batch_size={MICROBATCHES_EACH * ranks}",
    )
    model = f"--model.name={FAMILY}", "--model.args.n_layers=2", f"--training.seq_len={SEQ_LEN}"
    config = load_config(None, ["--debug.layout_invariant", *model, *rows, *flags])
    return resolve_job(config, ranks, capability_of(world.device))


def _steps(job: Job, world: World, backwards: bool) -> list[StepStats]:
    """`backwards` turns the order of the microbatches round, so other cards compute them too."""
    world = world if job.layout == world.layout else World(job.layout, world.device)
    count, found = job.batching.rows, []
    with determinism(job.config.debug):
        with _without_notes():
            state = build_state(job, world)
        for step in range(STEPS):
            rows = np.random.default_rng(step).integers(0, 256, (count, 1, SEQ_LEN + 1))
            mine = np.split(rows[::-1] if backwards else rows, job.layout.data)[world.data_rank]
            parts = [to_microbatch(row, None) for row in mine]
            found.append(train_step(state, Batch(parts, count, count * SEQ_LEN, step), 1e-3, {}))
    return found


@contextlib.contextmanager
def _without_notes() -> Iterator[None]:
    """Start-up's notes would break up the table."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _difference(expected: list[StepStats], found: list[StepStats]) -> str | None:
    for step, (first, second) in enumerate(zip(expected, found, strict=True), 1):
        if first.skipped:
            return f"step {step}: {first.skipped}"
        differs = (first.checksums - second.checksums) % 2**32 != 0
        differs |= first.squares != second.squares
        if differs.any() or sorted(first.losses) != sorted(second.losses):
            names = np.array(first.names)[differs]
            return f"step {step} differs, in {', '.join(names[-3:]) or 'the loss'}"
    return None


def _kernels_problem(world: World) -> str | None:
    """One card can show what shards and expert parallelism would do to its kernels."""
    job = _job(world)
    with determinism(job.config.debug):
        kernels, device = with_chosen_kernels(job, world).kernels, world.device
        checker = Checker(Sizes(), device, job.target.dtype)
        return (
            sums_problem(device, job.target.dtype, kernels.update)
            or experts_problem(checker, kernels)
            or _update_problem(checker, job.config.optimizer.implementation)
        )


def _update_problem(checker: Checker, implementation: str) -> str | None:
    start, results = checker.uniform(4, 5000), []
    step = AdamStep(0.1, 0.9, 0.95, 1e-8, 0.1, True, earlier_updates=2, gradient_scale=0.7)
    for shard_size in (5000, 95):
        shards = [[row.clone() for row in part] for part in start.split(shard_size, 1)]
        trained = [Trained(weight, grad, Moments(*moments)) for weight, grad, *moments in shards]
        with in_whole_vectors(trained) as tensors:
            adam_update(tensors, step, implementation, "torch")
        results.append(
            torch.cat([torch.stack([each.weight, *each.moments]) for each in trained], 1)
        )
    return None if torch.equal(*results) else "the update depends on where a shard ends"
