"""The `step` and `layer` parts: the same work on each stack, in interleaved rounds."""

import contextlib
import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.timing import interleave
from benchmarks.worker import WARM_UP_STEPS, StackError, Worker, package
from benchmarks.workloads import Job, Layer, Setup
from titanlite.train.device import matmul_rate

STACKS = ("titanlite", "torchtitan", "torchtitan-blocks", "transformers")
RATE = "matmul rate"


def measure(
    work: Job | Layer, setup: Setup, compiled: bool, stacks: Sequence[str]
) -> dict[str, Any]:
    stacks = [stack for stack in stacks if compiled or stack == package(stack)]
    rate = functools.partial(matmul_rate, setup.device, setup.dtype)
    steps = len(stacks) * (WARM_UP_STEPS + setup.rounds + 2)
    expected = steps * 2 * work.flops / rate()  # A step runs at about half the matmul rate.
    print(
        f"  about {expected:.0f} s of steps, after start-up{' and compiling' * compiled}",
        flush=True,
    )

    found: dict[str, dict[str, Any]] = {}
    workers: dict[str, Worker] = {}
    with contextlib.ExitStack() as running:
        for stack in stacks:
            if importlib.util.find_spec(package(stack)) is None:
                found[stack] = {"skipped": "not installed"}
                print(f"  {stack} is skipped: it is not installed")
                continue
            worker = running.enter_context(contextlib.closing(Worker(stack, work, setup, compiled)))
            try:
                found[stack] = worker.ask("warm_up")
                workers[stack] = worker
            except StackError as error:
                found[stack] = _failure(stack, error)
                worker.close()
        timers = {stack: functools.partial(w.ask, "time") for stack, w in workers.items()}
        times = interleave(timers | {RATE: rate}, setup.rounds)
        for stack, worker in workers.items():
            try:
                found[stack] |= worker.ask("count") | {"seconds": times[stack]}
            except StackError as error:
                found[stack] = _failure(stack, error)
    return {
        "work": dataclasses.asdict(work),
        "tokens": work.tokens,
        "flops": work.flops,
        "matmul_rate": max(times[RATE]),
        "stacks": found,
    }


def _failure(stack: str, error: StackError) -> dict[str, str]:
    print(f"  {stack} failed:\n{error}", file=sys.stderr)
    return {"failed": str(error)}
