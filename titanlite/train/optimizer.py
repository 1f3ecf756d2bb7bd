"""Adam on this rank's shards, and torchtitan's learning-rate schedule."""

import math

import torch
from torch import nn
from torch.optim.adam import adam

from titanlite.config import schema
from titanlite.parallel.shards import local


class Adam:
    """PyTorch's update, run on local shards so that parameters on any mesh share one kernel call.

    The moments exist from the start and are sharded like their parameters, so a checkpoint can be
    loaded into them as they are.
    """

    def __init__(self, model: nn.Module, config: schema.Optimizer) -> None:
        self.config = config
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.exp_avg = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.updates = 0

    @torch.no_grad()
    def step(self, lr: float, gradient_scale: float) -> None:
        config = self.config
        names = [name for name, p in self.parameters.items() if local(p).numel()]
        weights = [local(self.parameters[name]) for name in names]
        gradients = [local(self.parameters[name].grad) for name in names]  # type: ignore[arg-type]
        if gradient_scale != 1 and names:
            torch._foreach_mul_(gradients, gradient_scale)
        fused = config.implementation == "fused"
        device = weights[0].device if fused and names else "cpu"
        adam(
            weights,
            gradients,
            [local(self.exp_avg[name]) for name in names],
            [local(self.exp_avg_sq[name]) for name in names],
            [],
            list(torch.full((len(names),), self.updates, dtype=torch.float32, device=device)),
            fused=fused,
            foreach=config.implementation == "foreach",
            decoupled_weight_decay=config.name == "AdamW",
            lr=lr,
            beta1=config.beta1,
            beta2=config.beta2,
            eps=config.eps,
            weight_decay=config.weight_decay,
            amsgrad=False,
            maximize=False,
        )
        self.updates += 1

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


def phases(config: schema.LrScheduler, steps: int) -> tuple[int, int, int]:
    """The schedule's length, its warm-up and its decay. The last two are cut to fit the first."""
    total = config.total_steps or steps
    warmup = min(config.warmup_steps, total)
    decay = total if config.decay_ratio is None else round(total * config.decay_ratio)
    return total, warmup, min(decay, total - warmup)


def lr_factor(config: schema.LrScheduler, steps: int, step: int) -> float:
    """The share of the peak rate at `step`, counted from 1: warm up, hold, then decay."""
    total, warmup, decay = phases(config, steps)
    if step <= warmup:
        return step / warmup
    if not decay:
        return 1.0
    progress = min(1, max(0, step - 1 - (total - decay)) / decay)
    left = {
        "linear": 1 - progress,
        "sqrt": 1 - math.sqrt(progress),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[config.decay_type]
    return config.min_lr_factor + (1 - config.min_lr_factor) * left
