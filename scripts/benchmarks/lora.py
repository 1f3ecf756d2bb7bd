"""The `lora` part: a step that trains adapters, beside one that trains every weight."""

import contextlib
import dataclasses
import functools
from typing import Any

from benchmarks.timing import interleave
from benchmarks.worker import Worker, alive_together
from benchmarks.workloads import Job, Setup

WAYS = {"full": (), "LoRA, rank 8": ("--lora.rank=8",)}


def measure(job: Job, setup: Setup) -> dict[str, Any]:
    ways = {}
    for group in alive_together(list(WAYS), setup.device):
        with contextlib.ExitStack() as running:
            workers = {}
            for way in group:
                work = dataclasses.replace(job, flags=WAYS[way])
                worker = Worker("titanlite", work, setup, False)
                workers[way] = running.enter_context(contextlib.closing(worker))
                worker.ask("warm_up")
            timers = {way: functools.partial(w.ask, "time") for way, w in workers.items()}
            times = interleave(timers, setup.rounds)
            ways |= {way: w.ask("count") | {"seconds": times[way]} for way, w in workers.items()}
    return {"work": dataclasses.asdict(job), "ways": ways}
