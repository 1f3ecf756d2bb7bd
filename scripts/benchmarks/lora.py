"""The `lora` part: a step that trains adapters, beside one that trains every weight."""

import contextlib
import dataclasses
import functools
from typing import Any

from benchmarks.timing import interleave
from benchmarks.worker import Worker
from benchmarks.workloads import Job, Setup

WAYS = {"full": (), "LoRA, rank 8": ("--lora.rank=8",)}


def measure(job: Job, setup: Setup) -> dict[str, Any]:
    with contextlib.ExitStack() as running:
        workers = {}
        for way, flags in WAYS.items():
            worker = Worker("titanlite", dataclasses.replace(job, flags=flags), setup, False)
            workers[way] = running.enter_context(contextlib.closing(worker))
            worker.ask("warm_up")
        timers = {way: functools.partial(w.ask, "time") for way, w in workers.items()}
        times = interleave(timers, setup.rounds)
        ways = {way: w.ask("count") | {"seconds": times[way]} for way, w in workers.items()}
    return {"work": dataclasses.asdict(job), "ways": ways}
