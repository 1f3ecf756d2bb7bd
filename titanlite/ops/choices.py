"""The implementations of each op that a device can run, best first."""

import importlib.util
import os

import torch

from titanlite.ops.compiler import missing_program
from titanlite.ops.kernels import choose_kernels, grouped_mm_is_native

OPS = ("attention", "experts", "loss")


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


def candidates(op: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The last one is plain PyTorch, for when the others fail their check."""
    if op == "attention":
        return list(dict.fromkeys([choose_kernels(device, dtype, None).attention, "matmul"]))
    plain = "grouped_mm" if op == "experts" else "torch"
    if device.type != "cuda":
        return [plain, "reference"]
    if op == "experts" and grouped_mm_is_native(device, dtype):
        return [plain, "triton", "reference"]
    return ["triton", plain, "reference"]
