"""What the host knows of a step. It is the same on every rank."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Report:
    names: list[str]
    moe_layers: range
    losses: np.ndarray
    """Each data-parallel rank's share of the mean loss."""
    squares: np.ndarray
    """Each gradient's squared norm."""
    checksums: np.ndarray
    """The sum of each gradient's bit patterns, in deterministic mode."""
    counts: np.ndarray
    """[MoE layers, experts]: the tokens that each expert got."""
    routers: np.ndarray
    """[MoE layers, 4]: summed entropy, the auxiliary loss, the z-loss and the overflows."""
    notes: dict[str, np.ndarray]
    """Each rank's host values."""
    skipped: str | None = None
    """Why the step did not change the weights, if it did not."""
    exact_dispatch: bool = False
    replayed: bool = False

    @property
    def overflowed(self) -> bool:
        return bool(self.routers[:, 3].any())

    @property
    def ran_only_exact(self) -> bool:
        """Then no compiled block has run in this step."""
        return self.exact_dispatch and not self.replayed

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    @property
    def grad_norm(self) -> float:
        return math.sqrt(self.squares.sum())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def non_finite(self) -> list[str]:
        return [
            name for name, s in zip(self.names, self.squares, strict=True) if not math.isfinite(s)
        ]
