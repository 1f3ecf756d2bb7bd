"""A mixture-of-experts layer: a router, the routed experts and the shared ones."""

from torch import Tensor, nn

from titanlite.nn.context import Context, RouterStats
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.init import BASE_STD, ZEROS, Init, depth_std
from titanlite.nn.layers import parameter
from titanlite.nn.router import Balancing, Router
from titanlite.nn.shape import Shape
from titanlite.nn.unit import Unit
from titanlite.ops.experts import routed_experts
from titanlite.ops.kernels import Kernels


class Experts(Unit):
    """All routed experts of a layer. `w13` holds each one's gate rows, then its up rows."""

    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        count, dim, hidden = shape.num_experts, shape.dim, shape.moe_inter_dim
        self.limit = shape.swiglu_limit
        self.w13 = parameter(count, 2 * hidden, dim)
        self.w2 = parameter(count, dim, hidden)
        self.b13 = parameter(count, 2 * hidden) if shape.moe_bias else None
        self.b2 = parameter(count, dim) if shape.moe_bias else None
        std = depth_std(layer)
        # torchtitan scales GPT-OSS's gate by depth too, and leaves the other families' at 0.02.
        gate_std = std if shape.swiglu_limit else BASE_STD
        self.inits = {
            "w13": Init((gate_std, std), per_expert=True),
            "w2": Init(std, per_expert=True),
            "b13": ZEROS,
            "b2": ZEROS,
        }

    def compute(self, x: Tensor, ids: Tensor, scores: Tensor, kernels: Kernels) -> Tensor:
        weights = self.w13, self.w2, self.b13, self.b2
        return routed_experts(x, ids, scores, *weights, kernels=kernels, limit=self.limit)


class MoE(nn.Module):
    def __init__(self, shape: Shape, layer: int, balancing: Balancing) -> None:
        super().__init__()
        self.router = Router(shape, layer, balancing)
        self.experts = Experts(shape, layer)
        shared = shape.num_shared_experts * shape.moe_inter_dim
        self.shared_experts = FeedForward(shape.dim, shared, layer) if shared else None

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, RouterStats]:
        routing, stats = self.router(x, context)
        out = self.experts.forward(x.flatten(0, 1), *routing, context.kernels).view_as(x)
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return out, stats
