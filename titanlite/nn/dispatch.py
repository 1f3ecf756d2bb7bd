"""How tokens reach their experts. Expert parallelism has a dispatcher of its own."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from titanlite.nn.context import ForwardContext


class ExpertInputs(NamedTuple):
    """The tokens for this rank's experts. An id equal to their number is an expert elsewhere."""

    x: Tensor
    ids: Tensor
    scores: Tensor
    capacity: int | None = None
    """The most token-expert pairs that are on this rank, if some are elsewhere."""


class Dispatched(NamedTuple):
    wait: Callable[[], ExpertInputs]
    """Returns the tokens, once they have arrived."""
    combine: Callable[[Tensor], Tensor]
    """Brings the experts' sums back to their tokens."""


class Dispatcher(Protocol):
    def dispatch(
        self, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Dispatched: ...


class LocalDispatcher:
    """The dispatcher when every expert is on this rank."""

    def dispatch(
        self, x: Tensor, ids: Tensor, scores: Tensor, context: ForwardContext
    ) -> Dispatched:
        return Dispatched(lambda: ExpertInputs(x, ids, scores), lambda out: out)
