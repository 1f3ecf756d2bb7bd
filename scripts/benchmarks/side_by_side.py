"""The `step` and `layer` parts: the same work on each stack, timed in rounds."""

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.stacks import StackError, package, reason_to_skip
from benchmarks.timing import interleave
from benchmarks.worker import WARM_UP_STEPS, Worker, alive_together
from benchmarks.workloads import Job, Layer, Setup
from titanlite.train.device import matmul_rate

RATE = "matmul rate"


def measure(
    work: Job | Layer, setup: Setup, compiled: bool, stacks: Sequence[str]
) -> dict[str, Any]:
    stacks = [stack for stack in stacks if compiled or stack == package(stack)]
    rate = functools.partial(matmul_rate, setup.device, setup.dtype)
    rates = [rate()]
    steps = len(stacks) * (WARM_UP_STEPS + setup.rounds + 2)
    expected = steps * 2 * work.flops / rates[0]  # A step runs at about half the matmul rate.
    print(
        f"  about {expected:.0f} s of steps, after start-up{' and compiling' * compiled}",
        flush=True,
    )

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
    work: Job | Layer,
    setup: Setup,
    compiled: bool,
    request: str,
    running: contextlib.ExitStack,
) -> tuple[Worker | None, dict[str, Any]]:
    """A worker that lives as long as `running`, and its answer to `request`. Or None, and why."""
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
