"""A mixture-of-experts layer: a router, the routed experts and the shared ones."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.nn.context import Context, RouterStats
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.init import BASE_STD, ZEROS, Init, depth_std
from titanlite.nn.layers import own, parameter
from titanlite.nn.router import Balancing, Router
from titanlite.nn.shape import Shape
from titanlite.nn.unit import Unit
from titanlite.ops.experts import routed_experts
from titanlite.ops.experts_adapted import Adapters
from titanlite.ops.kernels import Kernels
from titanlite.ops.quantize import HIGH


class Arrived(NamedTuple):
    """The tokens for this rank's experts. An id equal to their number is an expert elsewhere."""

    x: Tensor
    ids: Tensor
    scores: Tensor
    capacity: int | None
    overflow: Tensor


class Dispatched(NamedTuple):
    arrive: Callable[[], Arrived]
    """Waits for the tokens."""
    combine: Callable[[Tensor], Tensor]
    """Brings the experts' sums back to their tokens."""


class Dispatcher(Protocol):
    def dispatch(self, x: Tensor, ids: Tensor, scores: Tensor, exact: bool) -> Dispatched: ...


class InPlace:
    """The dispatcher when every expert is on this rank."""

    def dispatch(self, x: Tensor, ids: Tensor, scores: Tensor, exact: bool) -> Dispatched:
        return Dispatched(
            lambda: Arrived(x, ids, scores, None, scores.new_zeros(())), lambda out: out
        )


class Experts(Unit):
    """All routed experts of a layer. `w13` holds each one's gate rows, then its up rows."""

    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        count, dim, hidden = shape.num_experts, shape.dim, shape.moe_inter_dim
        self.limit = shape.swiglu_limit
        self.precision = HIGH
        self.lora_scale = 0.0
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

    def compute(
        self, x: Tensor, ids: Tensor, scores: Tensor, capacity: int | None, kernels: Kernels
    ) -> Tensor:
        w13, w2, b13, b2 = (own(self, name) for name in ("w13", "w2", "b13", "b2"))
        return routed_experts(
            x, ids, scores, w13, w2, b13, b2,
            kernels=kernels, limit=self.limit, capacity=capacity, precision=self.precision,
            adapters=Adapters(*self._adapter("w13"), *self._adapter("w2")) if self.lora_scale else None,
        )  # fmt: skip

    def _adapter(self, weight: str) -> tuple[Tensor, Tensor]:
        a, b = own(self, f"{weight}_lora_a"), own(self, f"{weight}_lora_b")
        pad = -a.shape[1] % 8  # Grouped matmuls want strides of 16 bytes.
        return F.pad(a * self.lora_scale, (0, 0, 0, pad)), F.pad(b, (0, pad))


class MoE(nn.Module):
    def __init__(self, shape: Shape, layer: int, balancing: Balancing) -> None:
        super().__init__()
        self.router = Router(shape, layer, balancing)
        self.experts = Experts(shape, layer)
        shared = shape.num_shared_experts * shape.moe_inter_dim
        self.shared_experts = FeedForward(shape.dim, shared, layer) if shared else None
        self.dispatcher: Dispatcher = InPlace()

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, RouterStats]:
        routing, stats = self.router(x, context)
        sent = self.dispatcher.dispatch(
            x.flatten(0, 1), routing.experts, routing.weights, context.exact_dispatch
        )
        # The shared experts compute while the tokens travel.
        shared = None if self.shared_experts is None else self.shared_experts(x)
        *tokens, overflow = sent.arrive()
        out = sent.combine(self.experts.forward(*tokens, context.kernels)).view_as(x)
        return out if shared is None else out + shared, stats._replace(overflow=overflow)
