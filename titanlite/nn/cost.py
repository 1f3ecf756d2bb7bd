"""Parameters and FLOPs, counted from the model itself."""

from typing import NamedTuple

import torch

from titanlite.nn.decoder import Decoder
from titanlite.nn.shape import Shape


class Cost(NamedTuple):
    parameters: int
    active_parameters: int
    flops_per_token: int
    """Of forward and backward, by torchtitan's convention: 6 per matmul weight that a token uses,
    and attention over the whole row with no discount for the causal half. A sliding layer counts
    its window. Recomputation counts nothing."""


def cost(shape: Shape, seq_len: int) -> Cost:
    with torch.device("meta"):
        sizes = {name: p.shape for name, p in Decoder(shape).named_parameters()}
    active = matmul = 0
    for name, size in sizes.items():
        routed = ".experts." in name
        used = size.numel() // shape.num_experts * shape.top_k if routed else size.numel()
        active += used
        if len(size) == 2 + routed and (name != "tok_embeddings.weight" or shape.tie_embeddings):
            matmul += used
    keys = sum(min(shape.window(layer) or seq_len, seq_len) for layer in range(shape.n_layers))
    attention = keys * shape.n_heads * (shape.qk_width + shape.v_width)
    return Cost(sum(size.numel() for size in sizes.values()), active, 6 * (matmul + attention))
