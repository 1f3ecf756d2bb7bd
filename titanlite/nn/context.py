"""What every layer is told about the current forward pass, and what the routers report back."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from titanlite.nn.cache import LayerCache
from titanlite.ops.kernels import Kernels


class RouterStats(NamedTuple):
    """One layer's sums over one forward pass. They add across microbatches and ranks."""

    counts: Tensor
    entropy: Tensor
    aux_loss: Tensor
    z_loss: Tensor
    overflow: Tensor
    """Whether the tokens exceeded static dispatch's room."""


class Tally:
    """Collects the routers' statistics. Blocks return theirs, so a recompute counts nothing."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, RouterStats]] = []


@dataclass(frozen=True)
class Context:
    kernels: Kernels
    positions: Tensor | None = None
    """[batch or 1, seq]. Unset counts from 0 in each row."""
    documents: Tensor | None = None
    """Offsets of the documents that are masked from each other: see `Mask`."""
    token_weight: float = 1.0
    """One over the tokens of the whole step, on all ranks."""
    row_weight: float = 1.0
    """One over its rows."""
    tally: Tally | None = None
    exact_dispatch: bool = False
    cache: LayerCache | None = None
    """The decoder gives each block its own, when generating."""


class Inputs(NamedTuple):
    """The decoder's arguments for one microbatch."""

    tokens: Tensor
    labels: Tensor
    context: Context


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
