"""Parts that would train and give wrong results, if nothing refused them."""

import torch
from torch import nn

from titanlite import extend


def feed_forward(change):
    """Register a feed-forward that calls `change` on itself at the end of its __init__."""

    class Changed(extend.FeedForward):
        def __init__(self, config):
            super().__init__(config)
            change(self)

    extend.register_feed_forward(change.__name__, Changed)


@feed_forward
def plain_tensor(self):
    self.table = torch.eye(4)


@feed_forward
def childs_rule(self):
    self.inits = {"w2.weight": extend.Init()}


@feed_forward
def parents_reset(self):
    self.reset_parameters = lambda: nn.init.zeros_(self.w2.weight)


@feed_forward
def filled(self):
    nn.init.zeros_(self.w2.weight)


@feed_forward
def filled_after_reset(self):
    self.w2 = nn.Linear(self.w2.in_features, self.w2.out_features)
    nn.init.zeros_(self.w2.bias)


@feed_forward
def tied(self):
    self.w3.weight = self.w1.weight


class RunningNorm(nn.BatchNorm1d):
    def __init__(self, config):
        super().__init__(config.dim)

    def forward(self, x):
        return super().forward(x.mT).mT


class Counted(extend.FeedForward):
    sharding = extend.FeedForward.sharding

    def forward(self, x, context):
        context.add_metric("one", torch.ones(x.shape[:2]))
        return super().forward(x, context)


class Forgetful(extend.Callback):
    def state_dict(self):
        return {"count": 0}


class Late(extend.Callback):
    sums = None

    def after_update(self, step):
        self.sums = torch.ones(2) * self.run.rank

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


class Wrapper(torch.optim.Optimizer):
    def __init__(self, groups, config):
        self.inner = torch.optim.AdamW(groups)


extend.register_norm("running", RunningNorm)
extend.register_feed_forward("counted", Counted)
extend.register_callback("forgetful", Forgetful)
extend.register_callback("late", Late)
extend.register_optimizer("wrapper", Wrapper)
extend.register_loss("returned", lambda inputs, context, config: inputs.hidden.square())
extend.register_loss("averaged", lambda i, context, _: context.add_loss("m", i.hidden.mean(), 1))
extend.register_loss("router", lambda i, context, _: context.add_loss("z_loss", i.hidden, 1))
