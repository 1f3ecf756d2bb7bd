"""Has FSDP gather the weights of a module's projections into one buffer. See `nn/projections.py`."""

from typing import Any

import torch
from torch import Tensor, nn

from titanlite import torch_private
from titanlite.nn.projections import mergeable_layers


def gather_side_by_side(block: nn.Module) -> None:
    """Call this once FSDP has the block."""
    held = torch_private.fsdp_weights(block)
    for layers in mergeable_layers(block):
        weights = [held.get(layer) for layer in layers]
        if all(weights) and torch_private.fsdp_gathers_together_unpadded(weights):
            shared = _Buffer([torch_private.fsdp_gathered_size(each) for each in weights])
            for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
                torch_private.set_fsdp_gather_buffer(weight, shared, index)
                layer.lies_side_by_side = True


class _Buffer:
    """FSDP frees it after each use, by shrinking its storage, and it grows again for the next."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.whole: Any = None

    def piece(self, index: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.whole is None:
            self.whole = torch.empty(sum(self.sizes), dtype=dtype, device=device)
        return self.whole.narrow(0, sum(self.sizes[:index]), self.sizes[index])

    def is_allocated(self) -> bool:
        return self.whole.untyped_storage().nbytes() == self.whole.nbytes

    def allocate(self) -> None:
        if not self.is_allocated():
            self.whole.untyped_storage().resize_(self.whole.nbytes)
