"""The table of each op's implementations, and the choice among them that a forward pass is given."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from titanlite.ops.compiler import missing_program
from titanlite.ops.devices import Capability, capability_of

MIB = 2**20
OPS = ("attention", "experts", "loss", "update")


@dataclass(frozen=True)
class Target:
    """What a job computes on. A CPU has no capability."""

    capability: Capability | None
    dtype: torch.dtype

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_flash_attention(self) -> bool:
        return self.is_gpu and self.dtype.itemsize == 2

    @property
    def is_hopper_or_blackwell(self) -> bool:
        """Only the data-centre cards count. Blackwell's others are sm_120."""
        return self.capability is not None and self.capability[0] in (9, 10)

    @property
    def has_native_grouped_mm(self) -> bool:
        """On other cards, and in other dtypes, grouped_mm reads its offsets on the host."""
        return self.is_hopper_or_blackwell and self.dtype == torch.bfloat16


@dataclass(frozen=True)
class Backend:
    op: str
    name: str
    suits: Callable[[Target], bool]
    """Whether `auto` may choose it. The config can name any backend."""
    is_reference: bool = False
    """It is plain PyTorch, and far too slow to train with."""
    can_compile: bool = False
    """torch.compile can fuse its pointwise work."""
    has_lora_and_8_bits: bool = False
    needs_triton: bool = False
    is_deterministic: bool = True


_GROUPED_MM = Backend(
    "experts", "grouped_mm", lambda on: True, can_compile=True, has_lora_and_8_bits=True
)
_GROUPED_TRITON = Backend(
    "experts", "grouped_triton", lambda on: on.is_gpu, has_lora_and_8_bits=True, needs_triton=True
)

# Each op's backends are listed in order of preference.
BACKENDS = (
    Backend(
        "attention",
        "cudnn",
        lambda on: on.has_flash_attention and on.is_hopper_or_blackwell,
        is_deterministic=False,
    ),
    Backend("attention", "flash", lambda on: on.has_flash_attention),
    Backend("attention", "cpu_flash", lambda on: not on.is_gpu),
    Backend(
        "attention",
        "matmul",
        lambda on: on.is_gpu and not on.has_flash_attention,
        is_reference=True,
    ),
    replace(_GROUPED_TRITON, suits=lambda on: on.has_native_grouped_mm),
    replace(_GROUPED_MM, suits=lambda on: on.has_native_grouped_mm),
    Backend("experts", "triton", lambda on: on.is_gpu, needs_triton=True),
    _GROUPED_TRITON,
    _GROUPED_MM,
    Backend("experts", "reference", lambda on: False, is_reference=True),
    Backend("loss", "triton", lambda on: on.is_gpu, needs_triton=True),
    Backend("loss", "torch", lambda on: True, can_compile=True),
    Backend("loss", "reference", lambda on: False, is_reference=True),
    Backend("update", "triton", lambda on: on.is_gpu, needs_triton=True),
    Backend("update", "torch", lambda on: True),
)


def backend(op: str, name: str) -> Backend:
    return next(each for each in BACKENDS if (each.op, each.name) == (op, name))


def needs_triton(op: str, name: str) -> bool:
    return any(each.needs_triton for each in BACKENDS if (each.op, each.name) == (op, name))


def reference_of(op: str) -> str:
    return next(each.name for each in BACKENDS if each.op == op and each.is_reference)


def candidates(op: str, target: Target) -> list[str]:
    """Return the names of the backends that suit `target`, best first."""
    return list(dict.fromkeys(b.name for b in BACKENDS if b.op == op and b.suits(target)))


@dataclass(frozen=True)
class Kernels:
    """The backend that each op uses."""

    workspace: int
    """The size in bytes of one block of work in the experts and the loss."""
    attention: str
    experts: str = "grouped_mm"
    loss: str = "torch"
    update: str = "torch"
    experts_compiler: str = ""
    """The torch.compile backend that fuses the experts' pointwise work, if any."""
    loss_compiler: str = ""
    saves_memory: bool = False
    """Keep less for backward, and move more. Exact dispatch needs the room for uneven loads."""

    def using(self, op: str, name: str) -> "Kernels":
        change: dict[str, Any] = {op: name}
        return replace(self, **change)

    def compiling(self, op: str, compiler: str) -> "Kernels":
        return self.using(f"{op}_compiler", compiler)


def workspace_bytes(target: Target, workspace_mib: float | None) -> int:
    # Each block of the loss reads and writes the whole fp32 gradient of the output weight. A GPU
    # needs about a thousand rows a block to hide that behind the matmuls.
    default_mib = 1024 if target.is_gpu else 32
    return int((workspace_mib or default_mib) * MIB)


def pytorch_kernels(
    device: torch.device, dtype: torch.dtype, workspace_mib: float | None = None
) -> Kernels:
    """Return the backends that need nothing but PyTorch, and so no check at start-up."""
    target = Target(capability_of(device), dtype)
    attention = candidates("attention", target)[-1]  # cuDNN comes first, and needs the check.
    return Kernels(workspace_bytes(target, workspace_mib), attention)


def triton_obstacle(device: torch.device) -> str | None:
    """Say why the Triton kernels cannot run here, if they cannot."""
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
