"""Adam and AdamW, on this rank's shards."""

import collections
from typing import Any

import torch
from torch.optim.adam import adam

from titanlite.config.schema import Config
from titanlite.optim.groups import ParameterGroup
from titanlite.parallel.shards import local


class Adam(torch.optim.Optimizer):
    """PyTorch's update, run on local shards so that parameters on any mesh share one kernel call."""

    def __init__(self, groups: list[ParameterGroup], config: Config) -> None:
        super().__init__(groups, {})
        self.config = config.optimizer
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                self.state[weight]["exp_avg_sq"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        alike: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        for group in self.param_groups:
            settings = group["lr"], group["weight_decay"], group["updates"]
            alike[settings].update(zip(group["param_names"], group["params"], strict=True))
        for settings, weights in alike.items():
            # By name, small tensors lie among large ones and need no launches of their own.
            in_order = [weights[name] for name in sorted(weights)]
            if held := [weight for weight in in_order if local(weight).numel()]:
                self._update(held, *settings)

    def _update(self, weights: list[Any], lr: float, weight_decay: float, updates: int) -> None:
        config = self.config
        fused = config.implementation == "fused"
        device = weights[0].device if fused else "cpu"
        adam(
            [local(weight) for weight in weights],
            [local(weight.grad) for weight in weights],
            [local(self.state[weight]["exp_avg"]) for weight in weights],
            [local(self.state[weight]["exp_avg_sq"]) for weight in weights],
            [],
            list(torch.full((len(weights),), updates, dtype=torch.float32, device=device)),
            fused=fused,
            foreach=config.implementation == "foreach",
            decoupled_weight_decay=config.name == "AdamW",
            lr=lr,
            beta1=config.beta1,
            beta2=config.beta2,
            eps=config.eps,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
        )
