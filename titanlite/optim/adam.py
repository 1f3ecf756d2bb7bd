"""Adam and AdamW, on this rank's shards."""

import collections
import contextlib
from typing import Any

import torch

from titanlite.config.schema import Config
from titanlite.ops.adam import AdamStep, Moments, Trained, adam_update, in_whole_vectors
from titanlite.optim.groups import ParameterGroup
from titanlite.parallel.shards import local


class Adam(torch.optim.Optimizer):
    """The update runs on local shards, so that parameters on any mesh share one kernel call."""

    def __init__(
        self, groups: list[ParameterGroup], config: Config, backend: str = "torch"
    ) -> None:
        super().__init__(groups, {})
        self.config, self.backend = config.optimizer, backend
        self.arranged = (
            in_whole_vectors if config.debug.layout_invariant else contextlib.nullcontext
        )
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                self.state[weight]["exp_avg_sq"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None, gradient_scale: float = 1.0) -> Any:
        config = self.config
        alike: dict[AdamStep, dict[str, Any]] = collections.defaultdict(dict)
        for group in self.param_groups:
            step = AdamStep(
                lr=group["lr"],
                beta1=config.beta1,
                beta2=config.beta2,
                eps=config.eps,
                weight_decay=group["weight_decay"],
                decouples_decay=config.name == "AdamW",
                earlier_updates=group["updates"],
                gradient_scale=gradient_scale,
            )
            alike[step].update(zip(group["param_names"], group["params"], strict=True))
        for step, weights in alike.items():
            # By name, small tensors lie among large ones and need no launches of their own.
            in_order = [self._shards(weights[name]) for name in sorted(weights)]
            held = [each for each in in_order if each.weight.numel()]
            with self.arranged(held) as tensors:
                adam_update(tensors, step, config.implementation, self.backend)

    def _shards(self, weight: Any) -> Trained:
        state = self.state[weight]
        moments = Moments(local(state["exp_avg"]), local(state["exp_avg_sq"]))
        return Trained(local(weight), local(weight.grad), moments)
