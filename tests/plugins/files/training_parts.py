"""One of each part of a run that is outside the model."""

import numpy as np
import torch

from titanlite import extend


class Counting(extend.Section):
    stride: int = 1
    """How far apart a row's tokens are."""
    bounds: tuple[float, float] = (0.0, 1.0)


def counting(config, tokenizer):
    offsets = np.arange(config.training.seq_len + 1) * Counting.of(config).stride
    return lambda row: (row + offsets) % 256


class Diary(extend.Callback):
    def note(self, event, step):
        if self.run.rank == 0:
            with (self.run.folder / "diary.txt").open("a") as file:
                print(event, step, file=file)

    def on_start(self, step):
        self.note("start", step)

    def before_update(self, step):
        self.note("before", step)
        self.run.log("norm_gradient", self.run.model.norm.weight.grad.norm())

    def after_update(self, step):
        self.note("after", step)

    def on_validation(self, step, metrics):
        self.note("validation", step)
        self.run.log("perplexity", np.exp(metrics["validation_loss"]))

    def on_save(self, step):
        self.note("save", step)

    def on_end(self, step):
        self.note("end", step)


class Failing(extend.Callback):
    def after_update(self, step):
        raise KeyError("a slip of the user's")


class Unsaveable(extend.Callback):
    def state_dict(self):
        return {"seen": {1, 2}}


class Lookahead(torch.optim.Optimizer):
    """It copies the weights when it is built, and keeps a count that belongs to no parameter."""

    def __init__(self, groups, config):
        super().__init__(groups, {})
        self.weights = [weight for group in self.param_groups for weight in group["params"]]
        self.state["steps"] = 0
        for weight in self.weights:
            self.state[weight]["slow"] = weight.detach().clone()

    def step(self):
        self.state["steps"] += 1
        for weight in self.weights:
            weight -= self.param_groups[0]["lr"] * weight.grad
            if self.state["steps"] % 3 == 0:
                weight.copy_(self.state[weight]["slow"].lerp_(weight, 0.5))


def sgd_and_lookahead(groups, config):
    """Plain descent at 30 times the rate for the embedding, and Lookahead for the rest."""
    embedding = [group for group in groups if group["role"] == extend.Role.EMBEDDING]
    others = [group for group in groups if group["role"] != extend.Role.EMBEDDING]
    embedding[0].update(lr=30 * embedding[0]["lr"], weight_decay=0)
    return [torch.optim.SGD(embedding), Lookahead(others, config)]


def named_loss(name):
    return lambda inputs, context, config: context.add_metric(name, inputs.labels)


extend.register_section("counting", Counting)
extend.register_source("counting", counting)
extend.register_schedule("halving", lambda step, config: 0.5**step)
extend.register_optimizer("nadam", lambda groups, config: torch.optim.NAdam(groups))
extend.register_optimizer("two", sgd_and_lookahead)
extend.register_callback("diary", Diary)
extend.register_callback("failing", Failing)
extend.register_callback("unsaveable", Unsaveable)
extend.register_loss("label_mean", named_loss("label_mean"))
extend.register_loss("clashing", named_loss("grad_norm"))
