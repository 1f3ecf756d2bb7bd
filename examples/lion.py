"""Another optimizer: Lion steps by the sign of a momentum (Chen et al., 2023, arXiv:2302.06675).

./run_train.sh --plugin examples/lion.py --optimizer.name=lion --optimizer.lr=5e-4
"""

from typing import Any

import torch

from titanlite import extend
from titanlite.extend import Config, ParameterGroup, Role


class LionSettings(extend.Section):
    beta1: float = 0.9
    """The momentum's share in the direction of a step."""
    beta2: float = 0.99
    """The momentum's decay."""


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[ParameterGroup], config: Config) -> None:
        for group in groups:
            if group["role"] in (Role.NORM, Role.BIAS):
                group["weight_decay"] = 0.0
        super().__init__(groups, {})
        self.settings = LionSettings.of(config)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:  # These are DTensors when the model is sharded.
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = state["momentum"].lerp(weight.grad, 1 - self.settings.beta1).sign()
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                state["momentum"].lerp_(weight.grad, 1 - self.settings.beta2)


extend.register_section("lion", LionSettings)
extend.register_optimizer("lion", Lion)
