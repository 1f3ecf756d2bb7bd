"""Names the stacks, and finds the adapter that runs each one's installed release."""

import importlib.metadata
import importlib.util

import torch

from benchmarks.workloads import Setup

STACKS = ("titanlite", "torchtitan", "torchtitan-blocks", "transformers")
# Each release of torchtitan builds its models differently.
TORCHTITAN_ADAPTERS = {"0.2.2": "torchtitan_0_2", "0.4.0": "torchtitan_0_4"}


class StackError(Exception):
    """A stack could not run. The message is the reason, or its traceback."""


def package(stack: str) -> str:
    return stack.removesuffix("-blocks")


def _torchtitan_release() -> str:
    return importlib.metadata.version("torchtitan")


def adapter(stack: str) -> str:
    """Return the name of the module that has the stack's `model` and `experts`."""
    if package(stack) != "torchtitan":
        return f"benchmarks.stacks.{stack}"
    release = _torchtitan_release()
    old_torch = torch.__version__ < "2.13"
    remedy = f"Install torchtitan=={'0.2.2' if old_torch else '0.4.0'} as docs/performance.md says."
    if release not in TORCHTITAN_ADAPTERS:
        known = " and ".join(TORCHTITAN_ADAPTERS)
        raise StackError(f"The benchmark runs torchtitan {known}, not {release}. {remedy}")
    if release == "0.4.0" and old_torch:
        raise StackError(f"torchtitan 0.4.0 needs torch 2.13, not {torch.__version__}. {remedy}")
    return f"benchmarks.stacks.{TORCHTITAN_ADAPTERS[release]}"


def reason_to_skip(stack: str, setup: Setup) -> str | None:
    if importlib.util.find_spec(package(stack)) is None:
        return "it is not installed"
    runs_anywhere = package(stack) != "torchtitan" or _torchtitan_release() != "0.2.2"
    if not runs_anywhere and (setup.device.type, setup.dtype) != ("cuda", torch.bfloat16):
        return "release 0.2.2 needs a GPU and bfloat16"
    return None
