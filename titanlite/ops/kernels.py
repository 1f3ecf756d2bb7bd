"""Which implementation each op uses, and how much memory one block of its work may take."""

from dataclasses import dataclass

import torch

from titanlite.ops.devices import Capability

MIB = 2**20


@dataclass(frozen=True)
class Kernels:
    workspace: int
    """The bytes of one block of work in the experts and the loss."""
    attention: str
    """This is "flash" on a GPU in 16 bits, "cpu_flash" on a CPU, and otherwise "matmul"."""
    experts: str = "grouped_mm"
    """Or "triton", or "reference"."""
    loss: str = "torch"
    """Or "triton", or "reference"."""
    experts_compiler: str = ""
    """The torch.compile backend that fuses the experts' pointwise work, if any."""
    loss_compiler: str = ""


def choose_kernels(
    device: torch.device, dtype: torch.dtype, workspace_mib: float | None
) -> Kernels:
    """PyTorch's own kernels. The meta device gets a GPU's, so that a trace follows a GPU's path."""
    on_gpu = device.type != "cpu"
    # Each block of the loss reads and writes the whole fp32 gradient of the output weight. A GPU
    # needs about a thousand rows a block to hide that behind the matmuls.
    workspace_mib = workspace_mib or (1024 if on_gpu else 32)
    return Kernels(int(workspace_mib * MIB), attention_kernel(on_gpu, dtype))


def attention_kernel(on_gpu: bool, dtype: torch.dtype) -> str:
    if not on_gpu:
        return "cpu_flash"
    return "flash" if dtype.itemsize == 2 else "matmul"


def grouped_mm_is_native(capability: Capability | None, dtype: torch.dtype) -> bool:
    """On other cards, and in other dtypes, it reads the offsets and loops on the host."""
    return capability is not None and capability[0] in (9, 10) and dtype == torch.bfloat16


def blocks(length: int, bytes_each: int, workspace: int, multiple: int = 1) -> list[slice]:
    """Cut `range(length)` into even slices of at most `workspace` bytes.

    Each starts at a multiple of `multiple`, which is also the least size.
    """
    if length * bytes_each <= workspace:
        return [slice(0, length)]
    units = -(-length // multiple)
    count = -(-units // max(1, workspace // (bytes_each * multiple)))
    size = -(-units // count) * multiple
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
