"""What the ops need of torch.compile, which cannot see inside a custom op to fuse its work."""

import functools
import importlib.util
import os
import shutil
import traceback
from collections.abc import Callable
from typing import Any

import torch

from titanlite.errors import UserError, did_you_mean, gist

# PyTorch's limit of 8 would be met by a process that runs several jobs, one after another.
MOST_VARIANTS = 256


def compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """As one graph with static shapes. Its backward is compiled at once, so that it fails at once."""
    graph = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    # These settings are private in 2.11 to 2.14.
    partitioning = {"force_non_lazy_backward_lowering": True}
    if torch.__version__ < "2.13":
        # It would keep SwiGLU's result, which the model asks to have remade: 7 GiB in Llama 3 8B.
        partitioning["ban_recompute_materialized_backward"] = False
    more_variants = torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS)
    return more_variants(torch._functorch.config.patch(partitioning)(graph))


fused = functools.cache(compiled)


def is_compile_error(error: Exception) -> bool:
    """Whether torch.compile failed before it ran anything. Not all such errors share a class."""
    frames = traceback.extract_tb(error.__traceback__)
    while_compiling = any(frame.filename.endswith("_dynamo/convert_frame.py") for frame in frames)
    known = torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit
    return while_compiling or isinstance(error, known)


def graphs_compiled() -> int:
    from torch._dynamo.utils import counters  # Private in 2.11 to 2.14.

    return counters["stats"]["unique_graphs"]


def compile_obstacle(backend: str, device: torch.device, subject: str) -> str | None:
    """What `subject` lacks for torch.compile to work here, if anything, with the remedy."""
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
    """Compile one line, which finds a card that is too old, missing headers or a full cache."""
    try:
        _, was_compiled = compiled(_trial, backend)(torch.ones(8, device=device))
    except Exception as error:
        return f"a trial failed with {gist(error)}."
    return None if was_compiled else "it is switched off, as by TORCH_COMPILE_DISABLE."


def missing_program(variable: str, usual: list[str]) -> str | None:
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    return None if any(shutil.which(name) for name in names) else names[0]
