"""Adam and AdamW, on this rank's shards."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from titanlite.config.schema import Config
from titanlite.ops.adam import AdamStep, Moments, Trained, adam_update, in_whole_vectors
from titanlite.optim.groups import ParameterGroup
from titanlite.optim.moments import MomentStore
from titanlite.parallel.shards import local

MOMENTS = ("exp_avg", "exp_avg_sq")
WIDENED_ELEMENTS = 2**26
"""Moments in bf16 are widened for about this many weights at a time."""


class Adam(torch.optim.Optimizer):
    """The update runs on local shards, so that parameters on any mesh share one kernel call."""

    def __init__(
        self, groups: list[ParameterGroup], config: Config, backend: str = "torch"
    ) -> None:
        super().__init__(groups, {})
        self.config, self.backend = config.optimizer, backend
        self.store = MomentStore.of(config, backend)
        # Under layout invariance, both backends must give the bits of PyTorch's update.
        is_fused = config.optimizer.implementation == "fused" and not config.debug.layout_invariant
        self.kernel_rounds = self.store.is_narrow and backend == "triton" and is_fused
        self.arranged = (
            in_whole_vectors if config.debug.layout_invariant else contextlib.nullcontext
        )
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = {name: self.store.zeros_like(weight) for name in MOMENTS}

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
                decouples_decay=config.name != "Adam",
                earlier_updates=group["updates"],
                gradient_scale=gradient_scale,
            )
            alike[step].update(zip(group["param_names"], group["params"], strict=True))
        for step, weights in alike.items():
            for batch in self._batches(weights):
                self._update(batch, step)

    def _batches(self, weights: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        batch, size = {}, 0
        # By name, small tensors lie among large ones and need no launches of their own.
        for name in sorted(weights):
            if count := local(weights[name]).numel():
                batch[name], size = weights[name], size + count
            if self.store.is_narrow and size >= WIDENED_ELEMENTS:
                yield batch
                batch, size = {}, 0
        yield batch

    def _update(self, weights: dict[str, Any], step: AdamStep) -> None:
        held = []
        widened: list[tuple[Tensor, Tensor, str]] = []
        for name, weight in weights.items():
            stored = {
                f"{name}/{each}/{step.earlier_updates}": self.state[weight][each]
                for each in MOMENTS
            }
            if self.kernel_rounds:
                moments = Moments(*map(local, stored.values()))
                noises = tuple(self.store.noise(moment, key) for key, moment in stored.items())
            else:
                moments, noises = Moments(*map(self.store.take, stored.values())), ()
                widened += zip(stored.values(), moments, stored, strict=True)
            held.append(Trained(local(weight), local(weight.grad), moments, noises))
        with self.arranged(held) as tensors:
            adam_update(tensors, step, self.config.implementation, self.backend)
        for moment, values, key in widened:
            self.store.put_back(moment, values, key)
