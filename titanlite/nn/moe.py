"""A mixture-of-experts layer: a router, the routed experts and the shared ones."""

from torch import Tensor, nn

from titanlite import plugins
from titanlite.nn.block_config import MoEConfig, RouterConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.dispatch import Dispatcher, LocalDispatcher
from titanlite.nn.experts import Experts
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.init import BASE_STD
from titanlite.nn.layers import Linear
from titanlite.nn.router import Router
from titanlite.nn.sharding import PER_TOKEN


def router_class(config: RouterConfig) -> type[Router]:
    return plugins.ROUTERS.get(config.kind, Router)


class MoE(nn.Module):
    sharding = PER_TOKEN

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        self.router = router_class(config.router)(config.router)
        self.experts = Experts(config)
        self.shared_experts = FeedForward(config.shared_experts) if config.shared_experts else None
        self.shared_gate = Linear(config.dim, 1, BASE_STD) if config.shared_expert_gate else None
        if self.shared_gate is not None:
            self.shared_gate.keeps_precision = True
        self.dispatcher: Dispatcher = LocalDispatcher()

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ids, scores = self.router(x, context)
        finish = self.dispatcher.dispatch(
            self.experts, x.flatten(0, 1), ids.flatten(0, 1), scores.flatten(0, 1), context
        )
        # The shared experts compute while the tokens travel.
        shared = None if self.shared_experts is None else self.shared_experts(x, context)
        if self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        routed = finish().view_as(x)
        return routed if shared is None else routed + shared
