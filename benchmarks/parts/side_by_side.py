"""Times the same work on each stack, in rounds. These are the parts `step` and `layer`."""

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.results import Cases, Result
from benchmarks.stacks import StackError, package, reason_to_skip
from benchmarks.stacks.worker import WARM_UP_STEPS, Worker, alive_together
from benchmarks.timing import interleave
from benchmarks.workloads import Layer, Selection, Setup, WholeModel, layer, whole_model
from titanlite.runtime.device import matmul_rate

RATE = "matmul rate"


def step_cases(setup: Setup, selection: Selection) -> Cases:
    works = {family: whole_model(family, setup) for family in selection.families}
    return _in_each_mode(works, setup, selection)


def layer_cases(setup: Setup, selection: Selection) -> Cases:
    works = {"even": layer(setup), "skewed": layer(setup, skewed=True)}
    return _in_each_mode(works, setup, selection)


def _in_each_mode(
    works: Mapping[str, WholeModel | Layer], setup: Setup, selection: Selection
) -> Cases:
    for mode in selection.modes:
        for name, work in works.items():
            run = functools.partial(measure, work, setup, mode == "compiled", selection.stacks)
            yield f"{name}, {mode}", run


def measure(
    work: WholeModel | Layer, setup: Setup, compiled: bool, stacks: Sequence[str]
) -> Result:
    stacks = [stack for stack in stacks if compiled or stack == package(stack)]
    rate = functools.partial(matmul_rate, setup.device, setup.dtype)
    rates = [rate()]
    steps = len(stacks) * (WARM_UP_STEPS + setup.rounds + 2)
    expected = steps * 2 * work.flops / rates[0]  # A step runs at about half the matmul rate.
    preparation = "start-up and compiling" if compiled else "start-up"
    print(f"  about {expected:.0f} s of steps, after {preparation}", flush=True)

    found: dict[str, dict[str, Any]] = {}
    for group in alive_together(stacks, setup.device):
        with contextlib.ExitStack() as running:
            workers: dict[str, Worker] = {}
            for stack in group:
                worker, found[stack] = start(stack, work, setup, compiled, "warm_up", running)
                if worker:
                    workers[stack] = worker
            timers = {stack: functools.partial(w.ask, "time") for stack, w in workers.items()}
            times = interleave(timers | {RATE: rate}, setup.rounds)
            rates += times[RATE]
            for stack, worker in workers.items():
                try:
                    found[stack] |= worker.ask("count") | {"seconds": times[stack]}
                except StackError as error:
                    found[stack] = _failure(stack, error)
    return {
        "work": dataclasses.asdict(work),
        "tokens": work.tokens,
        "flops": work.flops,
        "matmul_rate": max(rates),
        "stacks": found,
    }


def start(
    stack: str,
    work: WholeModel | Layer,
    setup: Setup,
    compiled: bool,
    request: str,
    running: contextlib.ExitStack,
) -> tuple[Worker | None, dict[str, Any]]:
    """Return a worker that lives as long as `running` and its answer, or else None and the reason."""
    if reason := reason_to_skip(stack, setup):
        print(f"  {stack} is skipped: {reason}")
        return None, {"skipped": reason}
    began = time.perf_counter()
    worker = running.enter_context(contextlib.closing(Worker(stack, work, setup, compiled)))
    try:
        answer = worker.ask(request)
    except StackError as error:
        worker.close()
        return None, _failure(stack, error)
    elapsed = time.perf_counter() - began
    print(f"  {stack} started and warmed up in {elapsed:.0f} s", flush=True)
    return worker, answer | {"start_up_s": elapsed}


def _failure(stack: str, error: StackError) -> dict[str, str]:
    print(f"  {stack} failed:\n{error}", file=sys.stderr)
    return {"failed": str(error)}
