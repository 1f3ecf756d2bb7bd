"""Linear layers that read the same input, such as a mixer's q, k and v.

Each keeps its own weight under its own name. Mixed precision and FSDP make the copies that a pass
computes with, and put those of such layers side by side. One matmul then serves them all.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from titanlite import torch_private
from titanlite.nn.layers import Linear
from titanlite.ops.merged_linear import merged_linear


def project(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Return each layer's result for `x`. The results may be views of one tensor."""
    if not all(is_plain(layer) and layer.lies_side_by_side for layer in layers):
        return tuple(layer(x) for layer in layers)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return merged_linear(x, [layer.weight for layer in layers], biases)


def mergeable_layers(model: nn.Module) -> Iterator[list[Linear]]:
    """Yield the layers that each module names in `projections`, if one matmul can stand for them."""
    for module in model.modules():
        names = getattr(module, "projections", ())
        layers: list[Any] = [getattr(module, name, None) for name in names]
        if layers and all(map(is_plain, layers)):
            kinds = {(each.weight.dtype, each.in_features, each.bias is None) for each in layers}
            if len(kinds) == 1:
                yield layers


def is_plain(layer: object) -> bool:
    """LoRA, 8 bits and a user's hooks all need the layer itself to be called."""
    return (
        type(layer) is Linear
        and "forward" not in layer.__dict__
        and not torch_private.has_hooks(layer)
    )
