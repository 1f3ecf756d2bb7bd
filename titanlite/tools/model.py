"""A stored model, loaded whole into one process."""

import os

import torch

from titanlite.checkpoint.adapted import Adapted
from titanlite.checkpoint.find import find_model, open_model
from titanlite.checkpoint.weights import WeightSource
from titanlite.errors import UserError
from titanlite.nn.decoder import Decoder, meta_decoder
from titanlite.nn.init import initialize
from titanlite.ops.devices import use_gpu


def open_source(
    model: str | os.PathLike[str], base: str | os.PathLike[str] | None = None
) -> WeightSource:
    source = open_model(find_model(os.fspath(model)), base=os.fspath(base) if base else None)
    if base and not isinstance(source, Adapted):
        raise UserError(f"{model} has no LoRA adapters, so it needs no base. Leave that out.")
    return source


def load(source: WeightSource, dtype: torch.dtype, device: torch.device | str) -> Decoder:
    model = meta_decoder(source.config)
    model.cast_parameters(dtype)
    source.load_into(model.to_empty(device=device))
    saved = model.state_dict()  # A plug-in's part may have buffers that are not saved.
    initialize(model, source.seed, torch.device(device), only=lambda name: name not in saved)
    return model.eval()


def load_for_inference(source: WeightSource, dtype: str | None) -> Decoder:
    """Load on the GPU in bf16 if there is one, and otherwise on the CPU in fp32."""
    on_gpu = use_gpu()
    has_bf16 = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
    default = "bfloat16" if has_bf16 else "float32"
    chosen = getattr(torch, dtype or default)
    return load(source, chosen, "cuda" if on_gpu else "cpu").requires_grad_(False)
