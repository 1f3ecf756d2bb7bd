"""A stored model, loaded whole into one process."""

import os

import torch

from titanlite.checkpoint.find import find_model, open_model
from titanlite.checkpoint.stored import Stored
from titanlite.nn.decoder import Decoder
from titanlite.ops.devices import use_gpu


def open_stored(model: str | os.PathLike[str]) -> Stored:
    return open_model(find_model(os.fspath(model)))


def load(stored: Stored, dtype: torch.dtype, device: torch.device | str) -> Decoder:
    with torch.device("meta"):
        model = Decoder(stored.shape)
    model.cast_parameters(dtype)
    stored.load_into(model.to_empty(device=device))
    return model.eval()


def load_for_inference(stored: Stored, dtype: str | None) -> Decoder:
    """On the GPU in bf16 if there is one, and otherwise on the CPU in fp32."""
    on_gpu = use_gpu()
    chosen = getattr(
        torch,
        dtype
        or ("bfloat16" if on_gpu and torch.cuda.get_device_capability() >= (8, 0) else "float32"),
    )
    return load(stored, chosen, "cuda" if on_gpu else "cpu").requires_grad_(False)
