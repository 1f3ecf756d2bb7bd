"""The keys and values of earlier tokens, for generation. Its size never changes."""

from typing import NamedTuple

import torch
from torch import Tensor

from titanlite.nn.shape import Shape


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor

    def extend(self, k: Tensor, v: Tensor, positions: Tensor, window: int) -> Tensor:
        """Store the new tokens, and return which places each may see: [1, 1, new, length]."""
        self.keys[:, positions[0]] = k
        self.values[:, positions[0]] = v
        length = self.keys.shape[1]
        distance = positions[..., None] - torch.arange(length, device=k.device)
        return ((distance >= 0) & (distance < (window or length)))[:, None]


def new_cache(shape: Shape, length: int, like: Tensor) -> list[LayerCache]:
    widths = shape.qk_width, shape.v_width
    return [
        LayerCache(*(like.new_zeros(1, length, shape.kv_heads, width) for width in widths))
        for _ in range(shape.n_layers)
    ]
