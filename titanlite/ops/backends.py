"""The table of each op's implementations, and the choice among them that a forward pass is given."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from titanlite.ops.attention.flash_release import is_installed
from titanlite.ops.compiler import missing_program
from titanlite.ops.delta_rule import fla
from titanlite.ops.devices import Capability, capability_of

MIB = 2**20
ATTENTION_OPS = ("attention", "masked_attention")
OPS = (*ATTENTION_OPS, "delta_rule", "experts", "loss", "update")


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
    def outgrows_flash_2(self) -> bool:
        """FlashAttention-2 leaves these cards' own matmul instructions unused."""
        return self.has_flash_attention and self.is_hopper_or_blackwell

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
    """It is plain PyTorch, and far slower than a GPU's kernels."""
    can_compile: bool = False
    """torch.compile can fuse its pointwise work."""
    has_lora_and_8_bits: bool = False
    needs_triton: bool = False
    is_deterministic: bool = True
    """Whether its backward always adds in the same order."""
    could_win: Callable[[Target], bool] = lambda on: False
    """Whether it may be the fastest on a target. Start-up times those that may."""


def _suits_flash_3(on: Target) -> bool:
    is_hopper = on.capability is not None and on.capability[0] == 9
    return on.has_flash_attention and is_hopper and is_installed("flash3")


def _suits_flash_4(on: Target) -> bool:
    return on.outgrows_flash_2 and is_installed("flash4")


def _always(on: Target) -> bool:
    return True


_ATTENTION = (
    Backend("attention", "flash3", _suits_flash_3, could_win=_always),
    Backend("attention", "flash4", _suits_flash_4, could_win=_always),
    # PyTorch gives cuDNN no window, and cuDNN would plan anew for each number of documents.
    Backend(
        "attention",
        "cudnn",
        lambda on: on.outgrows_flash_2,
        is_deterministic=False,
        could_win=_always,
    ),
    Backend(
        "attention", "triton", lambda on: on.outgrows_flash_2, needs_triton=True, could_win=_always
    ),
    Backend(
        "attention",
        "flash",
        lambda on: on.has_flash_attention,
        could_win=lambda on: not (_suits_flash_3(on) or _suits_flash_4(on)),
    ),
    Backend("attention", "cpu_flash", lambda on: not on.is_gpu),
    Backend(
        "attention",
        "matmul",
        lambda on: on.is_gpu and not on.has_flash_attention,
        is_reference=True,
    ),
)
_GROUPED_MM = Backend("experts", "grouped_mm", _always, can_compile=True, has_lora_and_8_bits=True)
_GROUPED_TRITON = Backend(
    "experts",
    "grouped_triton",
    lambda on: on.is_gpu,
    has_lora_and_8_bits=True,
    needs_triton=True,
    could_win=lambda on: on.has_native_grouped_mm,
)

# Each op's backends are listed in order of preference.
BACKENDS = (
    *_ATTENTION,
    *(replace(each, op="masked_attention") for each in _ATTENTION if each.name != "cudnn"),
    # It multiplies fp32 as TF32, and picks its tiles by timing.
    Backend(
        "delta_rule",
        "fla",
        lambda on: on.has_flash_attention and not fla.obstacle(on.capability),
        needs_triton=True,
        is_deterministic=False,
    ),
    Backend("delta_rule", "torch", _always, is_reference=True),
    replace(_GROUPED_TRITON, suits=lambda on: on.has_native_grouped_mm),
    replace(_GROUPED_MM, suits=lambda on: on.has_native_grouped_mm),
    Backend("experts", "triton", lambda on: on.is_gpu, needs_triton=True, could_win=_always),
    _GROUPED_TRITON,
    _GROUPED_MM,
    Backend("experts", "reference", lambda on: False, is_reference=True),
    Backend("loss", "triton", lambda on: on.is_gpu, needs_triton=True),
    Backend("loss", "torch", _always, can_compile=True),
    Backend("loss", "reference", lambda on: False, is_reference=True),
    Backend("update", "triton", lambda on: on.is_gpu, needs_triton=True),
    Backend("update", "torch", _always),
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
    masked_attention: str = ""
    """For layers with a window or with documents. If it is empty, they use `attention`."""
    delta_rule: str = "torch"
    experts_compiler: str = ""
    """The torch.compile backend that fuses the experts' pointwise work, if any."""
    loss_compiler: str = ""
    experts_may_use_more: bool = False
    """Whether the experts' blocks may be larger than `workspace`, because the config sets none."""

    @property
    def workspace_of_experts(self) -> int:
        # Cutting the experts in blocks costs a copy of each result, and gathers the tokens again.
        return 3 * self.workspace if self.experts_may_use_more else self.workspace

    def using(self, op: str, name: str) -> "Kernels":
        change: dict[str, Any] = {op: name}
        return replace(self, **change)

    def compiling(self, op: str, compiler: str) -> "Kernels":
        return self.using(f"{op}_compiler", compiler)


def plain_kernels(target: Target, workspace_mib: float | None) -> Kernels:
    """Return the backends that need nothing but PyTorch, and so no check at start-up."""
    # Each block of the loss reads and writes the whole fp32 gradient of the output weight. A GPU
    # needs about a thousand rows a block to hide that behind the matmuls.
    default_mib = 1024 if target.is_gpu else 32
    return Kernels(
        workspace=int((workspace_mib or default_mib) * MIB),
        attention=candidates("attention", target)[-1],
        experts_may_use_more=target.is_gpu and workspace_mib is None,
    )


def pytorch_kernels(
    device: torch.device, dtype: torch.dtype, workspace_mib: float | None = None
) -> Kernels:
    return plain_kernels(Target(capability_of(device), dtype), workspace_mib)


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
