"""Applies torch.compile for the ops, since it cannot see inside a custom op to fuse its work."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from titanlite import torch_private
from titanlite.errors import UserError, did_you_mean, gist

# PyTorch's limit of 8 would be met by a process that runs several jobs, one after another.
MOST_VARIANTS = 256


def compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Compile `function` as one graph with static shapes."""
    graph = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    return torch_private.with_compiler_settings(graph, MOST_VARIANTS)


fused = functools.cache(compiled)


def fused_over_rows(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Compile `function` once for any number of rows in its tensors, if there is a `backend`."""
    if not backend:
        return function

    def run(*args: Any) -> Any:
        inputs = (with_any_rows(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
        return fused(function, backend)(*inputs)

    return run


def with_any_rows(tensor: torch.Tensor) -> torch.Tensor:
    alias = tensor.detach()  # A view would be tied to the size of its base.
    if len(alias) > 1:
        torch_private.mark_length_dynamic(alias)
    return alias


def compile_obstacle(backend: str, device: torch.device, subject: str) -> str | None:
    """Say what `subject` lacks for torch.compile to work here, if anything, with the remedy."""
    backends = torch.compiler.list_backends(exclude_tags=())
    if backend not in backends:
        return (
            f"compile.backend = {backend!r} is not one of "
            f"PyTorch's.{did_you_mean(backend, backends)} The usual one is 'inductor'."
        )
    if backend != "inductor":
        return None
    on_gpu = device.type == "cuda"
    if on_gpu and importlib.util.find_spec("triton") is None:
        return f"{subject} needs Triton on a GPU. Install PyTorch's CUDA build, which has it."
    variable, usual = ("CC", ["gcc", "clang"]) if on_gpu else ("CXX", ["g++", "clang++"])
    if missing := missing_program(variable, usual):
        return (
            f"{subject} needs a compiler, and {missing} is not there. Install {usual[0]}, or set "
            f"{variable}, or turn compiling off."
        )
    return None


def check_compiler(backend: str, device: torch.device, setting: str) -> None:
    """Refuse now what would otherwise fail in the first step, under pages of traceback."""
    if obstacle := compile_obstacle(backend, device, setting):
        raise UserError(obstacle)


def _trial(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    return x + 1, torch.compiler.is_compiling()


def trial_failure(backend: str, device: torch.device) -> str | None:
    """Say why a trial compile fails, as with a card too old, missing headers or a full cache."""
    try:
        _, was_compiled = compiled(_trial, backend)(torch.ones(8, device=device))
    except Exception as error:
        return f"a trial failed with {gist(error)}."
    return None if was_compiled else "it is switched off, as by TORCH_COMPILE_DISABLE."


def missing_program(variable: str, usual: list[str]) -> str | None:
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    return None if any(shutil.which(name) for name in names) else names[0]
