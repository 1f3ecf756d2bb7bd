"""A callback that keeps a moving average of the weights, in the run's checkpoints.

./run_train.sh --plugin examples/weight_average.py --training.callbacks=weight_average
"""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from titanlite import extend


class AverageSettings(extend.Section):
    decay: float = Field(default=0.99, ge=0, lt=1)
    """The old average's share in the new one."""


class WeightAverage(extend.Callback):
    def __init__(self, run: extend.Run) -> None:
        super().__init__(run)
        self.decay = AverageSettings.of(run.config).decay
        self.weights = {name: p for name, p in run.model.named_parameters() if p.requires_grad}
        # A copy of a sharded weight is sharded alike, so each rank averages its own part.
        self.average = {name: weight.clone() for name, weight in self.weights.items()}
        self.updates = 0

    def after_update(self, step: int) -> None:
        # Until there are enough updates this is their plain mean, so the initial weights leave it.
        decay = min(self.decay, self.updates / (self.updates + 1))
        for name, weight in self.weights.items():
            self.average[name].lerp_(weight, 1 - decay)
        self.updates += 1
        self.run.log("average_decay", decay)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average, "updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]  # The tensors are already filled in place.


extend.register_section("weight_average", AverageSettings)
extend.register_callback("weight_average", WeightAverage)
