"""A mixture-of-experts layer: a router, the routed experts and the shared ones."""

from torch import Tensor, nn

from titanlite import plugins
from titanlite.nn.block_config import MoEConfig, RouterConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.dispatch import Dispatcher, LocalDispatcher
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.init import ZEROS, Init
from titanlite.nn.layers import parameter
from titanlite.nn.roles import Role
from titanlite.nn.router import Router
from titanlite.nn.sharding import PER_TOKEN
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.routed import ExpertWeights, routed_experts


class Experts(nn.Module):
    """All routed experts of a layer. Each is a SwiGLU feed-forward."""

    role = Role.EXPERT

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        count, dim, hidden = config.router.num_experts, config.dim, config.hidden_dim
        self.limit = config.swiglu_limit
        self.w13 = parameter(count, 2 * hidden, dim)
        self.w2 = parameter(count, dim, hidden)
        self.b13 = parameter(count, 2 * hidden) if config.bias else None
        self.b2 = parameter(count, dim) if config.bias else None
        self.inits = {
            "w13": Init((config.input_std, config.output_std), per_expert=True),
            "w2": Init(config.output_std, per_expert=True),
            "b13": ZEROS,
            "b2": ZEROS,
        }
        self.compute = routed_experts

    def forward(
        self, x: Tensor, ids: Tensor, scores: Tensor, capacity: int | None, kernels: Kernels
    ) -> Tensor:
        weights = ExpertWeights(self.w13, self.w2, self.b13, self.b2)
        return self.compute(
            x, ids, scores, weights, kernels=kernels, limit=self.limit, capacity=capacity
        )


def router_class(config: RouterConfig) -> type[Router]:
    return plugins.ROUTERS.get(config.kind, Router)


class MoE(nn.Module):
    sharding = PER_TOKEN

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        self.router = router_class(config.router)(config.router)
        self.experts = Experts(config)
        self.shared_experts = FeedForward(config.shared_experts) if config.shared_experts else None
        self.dispatcher: Dispatcher = LocalDispatcher()

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ids, scores = self.router(x, context)
        sent = self.dispatcher.dispatch(
            x.flatten(0, 1), ids.flatten(0, 1), scores.flatten(0, 1), context
        )
        # The shared experts compute while the tokens travel.
        shared = None if self.shared_experts is None else self.shared_experts(x, context)
        routed = sent.combine(self.experts(*sent.wait(), context.kernels)).view_as(x)
        return routed if shared is None else routed + shared
