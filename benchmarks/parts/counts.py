"""Counts what one step of each stack asks of the dry GPU."""

import contextlib
import dataclasses
import functools

from benchmarks import workloads
from benchmarks.parts.side_by_side import start
from benchmarks.results import Cases, Result
from benchmarks.workloads import Layer, Selection, Setup, WholeModel

# Without values the gradient's norm reads as zero. Only a limit below titanlite's epsilon of 1e-6
# then makes it scale the gradients, as the peers do on every step.
ALWAYS_CLIP = "--training.max_norm=1e-7"


def cases(setup: Setup, selection: Selection) -> Cases:
    for family in selection.families:
        work = workloads.whole_model(family, setup)
        yield family, functools.partial(measure, work, setup, selection)
    yield "one expert layer", functools.partial(measure, workloads.layer(setup), setup, selection)


def measure(work: WholeModel | Layer, setup: Setup, selection: Selection) -> Result:
    """Count titanlite in each selected mode, and torchtitan compiled, which is its best."""
    if isinstance(work, WholeModel):
        work = dataclasses.replace(work, flags=(*work.flags, ALWAYS_CLIP))
    setup = dataclasses.replace(setup, autotune=False)  # There are no times to tune by.
    ways = [("titanlite", mode) for mode in ("compiled", "eager") if mode in selection.modes]
    ways += [("torchtitan", "compiled"), ("torchtitan-blocks", "compiled")]
    found = {}
    for stack, mode in ways:
        if stack in selection.stacks:
            with contextlib.ExitStack() as running:
                _, answer = start(stack, work, setup, mode == "compiled", "cost", running)
            found[f"{stack}, {mode}"] = answer
    return {"work": dataclasses.asdict(work), "stacks": found}
