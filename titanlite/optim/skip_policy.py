"""Decides which steps must not reach the weights."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from titanlite.config.schema import Training

NAMES_SHOWN = 12


@dataclass
class SkipPolicy:
    config: Training
    norms: list[float] = field(default_factory=list)
    """The gradient norms of the latest steps that were applied."""
    skips_in_a_row: int = 0

    def skip_reason(
        self, loss: float, norm: float, norms: Mapping[str, float], out_of_range: Sequence[str] = ()
    ) -> str | None:
        """Judge a step by its gradient's norm, and each parameter's. Say why it must be skipped."""
        reason = self._reason(loss, norm, norms, out_of_range)
        self.skips_in_a_row = self.skips_in_a_row + 1 if reason else 0
        if not reason:
            self.norms = [*self.norms, norm][-self.config.spike_window :]
        return reason

    def state_dict(self) -> dict[str, Any]:
        return {"guard": {"norms": self.norms, "skips_in_a_row": self.skips_in_a_row}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.norms, self.skips_in_a_row = state["guard"]["norms"], state["guard"]["skips_in_a_row"]

    def _reason(
        self, loss: float, norm: float, norms: Mapping[str, float], out_of_range: Sequence[str]
    ) -> str | None:
        unknown = [name for name, each in norms.items() if not math.isfinite(each)]
        if names := [name for name in unknown if name not in out_of_range]:
            return f"the gradient is not finite in {_some(names)}"
        if out_of_range:
            return (
                "the gradient is outside the range that debug.layout_invariant sums exactly, in "
                f"{_some(out_of_range)}"
            )
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return "the loss is not finite"
        factor = self.config.spike_factor
        if factor and 2 * len(self.norms) >= self.config.spike_window:
            usual = statistics.median(self.norms)
            if norm > factor * usual:
                return (
                    f"the gradient norm {norm:.4g} is a spike beside the recent {usual:.4g}, most "
                    f"of all in {max(norms, key=norms.__getitem__)}"
                )
        return None


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return f"{', '.join(names[-NAMES_SHOWN:])}{more}"
