"""Gives a block's modules their split weights as plain tensors, while a pass runs.

The maths then stays free of DTensors, which cost time in each operator, and which PyTorch 2.13
cannot compile under activation checkpointing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from titanlite.nn.decoder import Decoder
from titanlite.transforms.wrap import wrap


class LocalWeights:
    """An entry in a module's `__dict__` hides the parameter of that name, from attribute access only."""

    def __init__(self) -> None:
        self.hidden: dict[nn.Module, list[str]] = {}

    def apply(self, model: Decoder) -> None:
        """Call this after the weights are split, and before FSDP shards them further."""
        for block in model.blocks.values():
            if split := [module for module in block.modules() if _split_weights(module)]:
                wrap(block, functools.partial(self._run, split))

    def release(self) -> None:
        """Call this after backward, which may have run parts of a forward again."""
        for module, names in self.hidden.items():
            for name in names:
                del vars(module)[name]
        self.hidden.clear()

    def _run(self, split: list[nn.Module], forward: Callable[..., Tensor], *args: Any) -> Tensor:
        for module in split:
            plain: dict[str, Any] = {n: w.to_local() for n, w in _split_weights(module).items()}
            if getattr(module, "defers_bias", False):
                bias = dict(module.named_parameters())["bias"]
                plain |= {"bias": None, "deferred_bias": bias}
            vars(module).update(plain)
            self.hidden[module] = list(plain)
        return forward(*args)


@contextlib.contextmanager
def hiding(module: nn.Module, values: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Have the module find `values` in place of its weights of those names."""
    attributes = vars(module)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def _split_weights(module: nn.Module) -> dict[str, DTensor]:
    weights = module.named_parameters(recurse=False)
    return {name: weight for name, weight in weights if isinstance(weight, DTensor)}
