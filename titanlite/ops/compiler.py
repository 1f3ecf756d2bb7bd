"""What the ops need of torch.compile, which cannot see inside a custom op to fuse its work."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from titanlite.errors import UserError, did_you_mean


@functools.cache
def fused(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def graphs_compiled() -> int:
    from torch._dynamo.utils import counters  # Private in 2.11 to 2.13.

    return counters["stats"]["unique_graphs"]


def check_compiler(backend: str, device: torch.device, setting: str) -> None:
    """Refuse now what would otherwise fail in the first step, under pages of traceback."""
    backends = torch.compiler.list_backends(exclude_tags=())
    if backend not in backends:
        raise UserError(
            f"compile.backend = {backend!r} is not one of "
            f"PyTorch's.{did_you_mean(backend, backends)} The usual one is 'inductor'."
        )
    if backend != "inductor":
        return
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        raise UserError(
            f"{setting} needs Triton on a GPU. Install PyTorch's CUDA build, which has it."
        )
    variable, usual = (
        ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++", "clang++"])
    )
    if missing := missing_program(variable, usual):
        raise UserError(
            f"{setting} needs a compiler, and {missing} is not there. Install {usual[0]}, or set "
            f"{variable}, or turn compiling off."
        )


def missing_program(variable: str, usual: list[str]) -> str | None:
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    return None if any(shutil.which(name) for name in names) else names[0]
