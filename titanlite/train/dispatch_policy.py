"""When a step uses exact dispatch instead of static."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

CALM_STEPS = 10


@dataclass
class DispatchPolicy:
    """Exact steps also report whether they would have overflowed.

    So a run that keeps overflowing stays exact, and pays for one pass a step. It goes back to
    static after `CALM_STEPS` steps in a row that would have fitted.
    """

    always_exact: bool
    exact_steps_left: int = 0

    @property
    def exact(self) -> bool:
        return self.always_exact or self.exact_steps_left > 0

    def observe(self, overflowed: bool) -> None:
        self.exact_steps_left = CALM_STEPS if overflowed else max(0, self.exact_steps_left - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"exact_steps_left": self.exact_steps_left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.exact_steps_left = state["exact_steps_left"]
