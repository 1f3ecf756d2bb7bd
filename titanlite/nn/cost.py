"""Parameters and FLOPs, counted from the model itself."""

import functools
from typing import NamedTuple

import torch

from titanlite.nn.decoder import Decoder
from titanlite.nn.shape import Shape

FLOPS_PER_BYTE = 300  # What an H100 computes in the time that it takes to move a byte.


class Cost(NamedTuple):
    parameters: int
    active_parameters: int
    flops_per_token: int
    """Of forward and backward, by torchtitan's convention: 6 per matmul weight that a token uses,
    and attention over the whole row with no discount for the causal half. A sliding layer counts
    its window. Recomputation counts nothing."""


@functools.lru_cache(maxsize=8)
def _sizes(shape_json: str) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {
            n: p.shape for n, p in Decoder(Shape.model_validate_json(shape_json)).named_parameters()
        }


def _used(shape: Shape, name: str, size: torch.Size) -> int:
    return size.numel() // shape.num_experts * shape.top_k if ".experts." in name else size.numel()


def layer_parameters(shape: Shape) -> list[int]:
    layers = [0] * shape.n_layers
    for name, size in _sizes(shape.model_dump_json()).items():
        if name.startswith("layers."):
            layers[int(name.split(".")[1])] += size.numel()
    return layers


def layer_costs(shape: Shape, seq_len: int, tokens: int) -> tuple[int, list[int], int]:
    """FLOPs a token of the embedding, of each layer and of the loss, in microbatches of `tokens`.

    The embedding has no FLOPs. It costs the time to write its whole gradient in each microbatch.
    """
    heads = shape.n_heads * (shape.qk_width + shape.v_width)
    layers = [
        6 * heads * min(shape.window(layer) or seq_len, seq_len) for layer in range(shape.n_layers)
    ]
    for name, size in _sizes(shape.model_dump_json()).items():
        if name.startswith("layers.") and len(size) == 2 + (".experts." in name):
            layers[int(name.split(".")[1])] += 6 * _used(shape, name, size)
    table = shape.vocab_size * shape.dim
    return 4 * table * FLOPS_PER_BYTE // tokens, layers, 6 * table


def cost(shape: Shape, seq_len: int) -> Cost:
    sizes = _sizes(shape.model_dump_json())
    _, layers, loss = layer_costs(shape, seq_len, seq_len)
    active = sum(_used(shape, name, size) for name, size in sizes.items())
    return Cost(sum(size.numel() for size in sizes.values()), active, sum(layers) + loss)
