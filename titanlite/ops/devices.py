"""Decides whether to compute on a GPU. A machine with cards uses its CPU only when asked to."""

import ctypes
import os
import warnings
from pathlib import Path

import torch

from titanlite.errors import UserError

Capability = tuple[int, int]


def use_gpu() -> bool:
    """Return False if there are no cards or the user hid them, and raise if they are unusable."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Slurm writes the last of these in a job that asked for no GPUs.
    if visible in ("", "-1", "NoDevFiles") or not (cards := _cards_installed()):
        return False
    if torch.version.cuda is None:
        remedy = f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build."
    else:
        said = [str(each.message).partition(" (Triggered")[0] for each in complaints]
        remedy = (
            f"PyTorch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and "
            "nvidia-smi shows which one is here. Update the driver, or install a build for it."
        )
        if visible is not None:
            remedy += f" Check CUDA_VISIBLE_DEVICES={visible} too."
        remedy = "\n".join([remedy, *(f"PyTorch says: {each}" for each in said)])
    raise UserError(
        f"this machine has {cards} NVIDIA GPU(s), and PyTorch cannot use them.\n{remedy}\n"
        'To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
    )


def _cards_installed() -> int:
    """Count the cards. NVML works with any PyTorch, and the device files exist even without NVML."""
    count = ctypes.c_uint(0)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        pass
    else:
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return count.value or torch.cuda.device_count() or len(list(Path("/dev").glob("nvidia[0-9]*")))


def capability_of(device: torch.device) -> Capability | None:
    """Return a card's compute capability, or None for a CPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def is_recording_graph() -> bool:
    """Whether launches now go into a CUDA graph. Compiled code is the same either way."""
    if torch.compiler.is_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
