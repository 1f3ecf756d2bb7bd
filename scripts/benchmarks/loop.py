"""The `loop` part: what the loader, metrics, clipping and the host read add to a bare step.

A real run is trained, and a bare step on the same batch is slipped in after each of its steps.
"""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import stack_titanlite
from benchmarks.worker import WARM_UP_STEPS, lone_rank
from benchmarks.workloads import Job, Setup
from titanlite.data.loader import Batch
from titanlite.nn.context import Tally
from titanlite.train import loop
from titanlite.train.device import synchronize
from titanlite.train.report import Report
from titanlite.train.step import inputs, train_step
from titanlite.train.trainee import Trainee

DEFAULT_JOB = Job("gpt_oss", "tiny", {}, 16, 128)


def bare_step(trainee: Trainee, batch: Batch, lr: float) -> None:
    for part in batch.microbatches:
        trainee.model(*inputs(trainee, part, batch, Tally(), False)).backward()
    trainee.optimizer.step(lr, 1.0)
    trainee.optimizer.zero_grad()


def measure(job: Job, setup: Setup) -> dict[str, Any]:
    marks: list[list[float]] = []

    def now() -> float:
        synchronize(setup.device)
        return time.perf_counter()

    def both_steps(trainee: Trainee, batch: Batch, lr: float, *rest: Any) -> Report:
        start = now()
        report = train_step(trainee, batch, lr, *rest)
        middle = now()
        bare_step(trainee, batch, lr)
        marks.append([start, middle, now()])
        return report

    steps = WARM_UP_STEPS + setup.rounds
    with tempfile.TemporaryDirectory() as folder, lone_rank(setup.device):
        tokens = Path(folder) / "tokens.npy"
        np.save(
            tokens, np.random.default_rng(0).integers(0, 256, 2 * steps * job.tokens, np.uint16)
        )
        config = stack_titanlite.configure(
            job,
            setup,
            f"--job.dump_folder={folder}/run",
            f"--training.dataset_path={tokens}",
            f"--training.steps={steps}",
            "--training.holdout=0",
            "--training.max_norm=1e-3",  # So that every step pays for clipping.
            "--lr_scheduler.warmup_steps=0",
            "--metrics.log_freq=10",
        )
        with mock.patch.object(loop, "train_step", both_steps):
            loop.train(config, stack_titanlite.one_rank(config, job, setup), lambda same: same)
    start, middle, end = np.array(marks[WARM_UP_STEPS:]).T
    previous_end = np.array(marks[WARM_UP_STEPS - 1 : -1])[:, 2]
    seconds = {"loop": middle - previous_end, "between": start - previous_end, "bare": end - middle}
    return {"seconds": {name: values.tolist() for name, values in seconds.items()}}
