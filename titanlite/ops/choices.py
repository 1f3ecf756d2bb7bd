"""The implementations of each op that a device can run, best first."""

import importlib.util
import os

import torch

from titanlite.ops.compiler import missing_program
from titanlite.ops.devices import Capability
from titanlite.ops.kernels import attention_kernel, grouped_mm_is_native

OPS = ("attention", "experts", "loss")
REFERENCES = {"attention": "matmul", "experts": "reference", "loss": "reference"}
"""For each op, the plain implementation that is far too slow to train with."""


def triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run here, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else "without a GPU they run only under TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "they need sm_80 or later"
    if missing := missing_program("CC", ["gcc", "clang"]):
        return f"Triton needs a C compiler, and {missing} is not there"
    return None


def candidates(op: str, capability: Capability | None, dtype: torch.dtype) -> list[str]:
    """For a card, or with no `capability` for a CPU. References run only on request."""
    if op == "attention":
        return [attention_kernel(capability is not None, dtype)]
    plain = "grouped_mm" if op == "experts" else "torch"
    if capability is None:
        return [plain]
    if op == "experts" and grouped_mm_is_native(capability, dtype):
        return [plain, "triton"]
    return ["triton", plain]
