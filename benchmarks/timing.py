"""Times single steps in turn, so that a machine's changing speed cancels in their ratios."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from titanlite.runtime.device import synchronize


def seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def interleave(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Call each timer once a round. The order rotates, so that none always goes first."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(timers[name]())
    return times


def compare(
    runs: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Time functions of this process, after one call of each to warm up."""
    timers = {name: functools.partial(seconds, run, device) for name, run in runs.items()}
    interleave(timers, 1)
    return interleave(timers, rounds)


def quartiles(values: Sequence[float]) -> list[float]:
    if len(values) == 1:
        return [values[0]] * 3
    return statistics.quantiles(values, n=4, method="inclusive")


def ratios(times: Sequence[float], others: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(times, others, strict=True)]
