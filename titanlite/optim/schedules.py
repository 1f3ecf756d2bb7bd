"""The learning rate at each step: torchtitan's schedule, or a plug-in's."""

import math
from typing import NamedTuple

from titanlite import plugins
from titanlite.config.schema import Config, LrScheduler


class Lengths(NamedTuple):
    """The schedule's length in steps, and those of its warm-up and decay, which are cut to fit."""

    total: int
    warmup: int
    decay: int


def learning_rate(config: Config, step: int) -> float:
    """Steps count from 1."""
    if schedule := plugins.SCHEDULES.get(config.lr_scheduler.name):
        return config.optimizer.lr * float(schedule(step, config))
    return config.optimizer.lr * lr_factor(config.lr_scheduler, config.training.steps, step)


def lengths(config: LrScheduler, steps: int) -> Lengths:
    total = config.total_steps or steps
    warmup = min(config.warmup_steps, total)
    decay = total if config.decay_ratio is None else round(total * config.decay_ratio)
    return Lengths(total, warmup, min(decay, total - warmup))


def lr_factor(config: LrScheduler, steps: int, step: int) -> float:
    """Return the share of the peak rate at `step`: warm up, hold, and then decay."""
    total, warmup, decay = lengths(config, steps)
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
