"""Reads a saved tensor, also from inside the subclass that float8 or MXFP8 training wraps it in.

Such a wrapper holds the ordinary master weight. Its class is never imported or run.
"""

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

WRAPPING_PACKAGES = ("torchao.", "torchtitan.")


class _StandIn(Tensor):
    """It takes the place of the wrapper's class, and of the classes of the wrapper's settings."""

    def __new__(cls, *arguments: Any) -> Any:
        # Only settings are made this way, and PyTorch lets a pickle fill this.
        return OrderedDict()

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        raise TypeError("a wrapper has no values of its own")


def load_tensor(saved: bytes) -> Tensor:
    try:
        tensor = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
    except pickle.UnpicklingError:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved))
        stand_ins: Any = [(_StandIn, name) for name in names if name.startswith(WRAPPING_PACKAGES)]
        with torch.serialization.safe_globals(stand_ins):
            tensor = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return tensor
    inside = [value for value in vars(tensor).values() if type(value) is Tensor]
    (weight,) = [t for t in inside if (t.shape, t.dtype) == (tensor.shape, tensor.dtype)]
    return weight
