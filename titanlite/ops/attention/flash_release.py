"""FlashAttention-3 and 4, which PyTorch puts behind its own flash operators if they are installed."""

import importlib.util
import warnings
from typing import NamedTuple

from torch.nn import attention


class Release(NamedTuple):
    name_in_pytorch: str
    module: str


RELEASES = {
    "flash3": Release("FA3", "flash_attn_interface"),
    "flash4": Release("FA4", "flash_attn.cute"),
}
UNPADDED = (192, 128)
"""Besides equal ones, both take these widths of the keys and the values."""

_active = "flash"


def is_installed(backend: str) -> bool:
    try:
        return importlib.util.find_spec(RELEASES[backend].module) is not None
    except ImportError:  # The parent package is missing, or does not load.
        return False


def activate(backend: str) -> None:
    """Switch PyTorch's flash operators, for the whole process. "flash" is its own FlashAttention-2."""
    global _active
    if backend == _active:
        return
    if _active != "flash":
        attention.restore_flash_attention_impl()
        _active = "flash"
    if backend != "flash":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            attention.activate_flash_attention_impl(RELEASES[backend].name_in_pytorch)
        _active = backend
