"""How tokens reach their experts. Expert parallelism has a dispatcher of its own."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from titanlite.nn.context import ForwardContext
from titanlite.nn.experts import Experts


class Dispatcher(Protocol):
    def dispatch(
        self, experts: Experts, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Callable[[], Tensor]:
        """Start sending the tokens. Return a function that gives each one's weighted sum."""


class LocalDispatcher:
    """The dispatcher when every expert is on this rank."""

    def dispatch(
        self, experts: Experts, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Callable[[], Tensor]:
        return lambda: experts(x, ids, scores, None, context.kernels)
