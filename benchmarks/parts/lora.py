"""Measures a step that trains adapters, beside one that trains every weight."""

import contextlib
import dataclasses
import functools

from benchmarks.results import Cases, Result
from benchmarks.stacks.worker import Worker, alive_together
from benchmarks.timing import interleave
from benchmarks.workloads import Selection, Setup, WholeModel, whole_model

WAYS = {"full": (), "LoRA, rank 8": ("--lora.rank=8",)}


def cases(setup: Setup, selection: Selection) -> Cases:
    for family in selection.families[-1:] if setup.tiny else selection.families:
        yield family, functools.partial(measure, whole_model(family, setup), setup)


def measure(work: WholeModel, setup: Setup) -> Result:
    ways: dict[str, Result] = {}
    for group in alive_together(list(WAYS), setup.device):
        with contextlib.ExitStack() as running:
            workers = {}
            for way in group:
                changed = dataclasses.replace(work, flags=WAYS[way])
                worker = Worker("titanlite", changed, setup, False)
                workers[way] = running.enter_context(contextlib.closing(worker))
                worker.ask("warm_up")
            timers = {way: functools.partial(w.ask, "time") for way, w in workers.items()}
            times = interleave(timers, setup.rounds)
            ways |= {way: w.ask("count") | {"seconds": times[way]} for way, w in workers.items()}
    return {"work": dataclasses.asdict(work), "ways": ways}
