"""The `counts` part: what one step of each stack asks of the dry GPU."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from benchmarks.side_by_side import start
from benchmarks.workloads import Job, Layer, Setup

# Without values the gradient's norm reads as zero. Only a limit below titanlite's epsilon of 1e-6
# then makes it scale the gradients, as the peers do on every step.
ALWAYS_CLIP = "--training.max_norm=1e-7"


def measure(
    work: Job | Layer, setup: Setup, modes: Sequence[str], stacks: Sequence[str]
) -> dict[str, Any]:
    """titanlite in each of `modes`, and torchtitan compiled, which is its best."""
    if isinstance(work, Job):
        work = dataclasses.replace(work, flags=(*work.flags, ALWAYS_CLIP))
    setup = dataclasses.replace(setup, autotune=False)  # There are no times to tune by.
    ways = [("titanlite", mode) for mode in ("compiled", "eager") if mode in modes]
    ways += [("torchtitan", "compiled"), ("torchtitan-blocks", "compiled")]
    found = {}
    for stack, mode in ways:
        if stack in stacks:
            with contextlib.ExitStack() as running:
                _, answer = start(stack, work, setup, mode == "compiled", "cost", running)
            found[f"{stack}, {mode}"] = answer
    return {"work": dataclasses.asdict(work), "stacks": found}
