"""The seam through which a module is recomputed, compiled or sharded without being renamed."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Unit(nn.Module):
    """A module whose `compute` runs through `self.run`, which parallel/ may wrap."""

    def __init__(self) -> None:
        super().__init__()
        self.run: Callable[..., Any] = type(self).compute

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def forward(self, *args: Any) -> Any:
        return self.run(self, *args)

    def hold(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`. Under FSDP this module's weights are gathered while it runs."""
        return function(*args)
