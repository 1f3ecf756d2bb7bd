"""Measures what the loader, metrics, clipping and the host read add to a bare step.

A real run is trained, and a bare step on the same batch is slipped in after each of its steps.
"""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.results import Cases, Result
from benchmarks.stacks.titanlite import one_rank_job
from benchmarks.stacks.worker import WARM_UP_STEPS, lone_rank
from benchmarks.workloads import Selection, Setup, WholeModel, whole_model
from titanlite.data.loader import Batch
from titanlite.metrics.step_stats import StepStats
from titanlite.parallel.mesh import World
from titanlite.runtime.device import synchronize
from titanlite.train import loop
from titanlite.train.passes import inputs
from titanlite.train.state import TrainState
from titanlite.train.step import train_step

DEFAULT_JOB = WholeModel("gpt_oss", "tiny", {}, 16, 128)


def cases(setup: Setup, selection: Selection) -> Cases:
    yield "gpt_oss", functools.partial(measure, whole_model("gpt_oss", setup), setup)
    if not setup.tiny:
        yield "the default job", functools.partial(measure, DEFAULT_JOB, setup)


def bare_step(state: TrainState, batch: Batch, lr: float) -> None:
    for part in batch.microbatches:
        state.model(*inputs(state, part, batch)).backward()
    state.optimizer.step(lr, 1.0)
    state.optimizer.zero_grad()


def measure(work: WholeModel, setup: Setup) -> Result:
    marks: list[list[float]] = []

    def now() -> float:
        synchronize(setup.device)
        return time.perf_counter()

    def both_steps(state: TrainState, batch: Batch, lr: float, *rest: Any) -> StepStats:
        start = now()
        stats = train_step(state, batch, lr, *rest)
        middle = now()
        bare_step(state, batch, lr)
        marks.append([start, middle, now()])
        return stats

    steps = WARM_UP_STEPS + setup.rounds
    with tempfile.TemporaryDirectory() as folder, lone_rank(setup.device):
        tokens = Path(folder) / "tokens.npy"
        np.save(
            tokens, np.random.default_rng(0).integers(0, 256, 2 * steps * work.tokens, np.uint16)
        )
        job = one_rank_job(
            work,
            setup,
            f"--job.dump_folder={folder}/run",
            f"--training.dataset_path={tokens}",
            f"--training.steps={steps}",
            "--training.holdout=0",
            "--training.max_norm=1e-3",  # Every step then pays for clipping.
            "--lr_scheduler.warmup_steps=0",
            "--metrics.log_freq=10",
        )
        with mock.patch.object(loop, "train_step", both_steps):
            loop.train(job, World(job.layout, setup.device), check_fit=lambda job: job)
    start, middle, end = np.array(marks[WARM_UP_STEPS:]).T
    previous_end = np.array(marks[WARM_UP_STEPS - 1 : -1])[:, 2]
    seconds = {"loop": middle - previous_end, "between": start - previous_end, "bare": end - middle}
    return {"seconds": {name: values.tolist() for name, values in seconds.items()}}
