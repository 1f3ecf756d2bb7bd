"""The dense SwiGLU feed-forward, which also serves as the shared experts."""

from torch import Tensor

from titanlite.nn.init import BASE_STD, depth_std
from titanlite.nn.layers import Last, Linear, Through, straight_through
from titanlite.nn.unit import Unit
from titanlite.ops.remake import Cheap, remade
from titanlite.ops.swiglu import swiglu


class FeedForward(Unit):
    def __init__(self, dim: int, hidden: int, layer: int) -> None:
        super().__init__()
        self.w1 = Linear(dim, hidden, BASE_STD)
        self.w3 = Linear(dim, hidden, depth_std(layer))
        self.w2 = Linear(hidden, dim, depth_std(layer))
        self.through: Through = straight_through
        self.cheap: Cheap = remade

    def compute(self, x: Tensor) -> Tensor:
        def body(x: Tensor, last: Last) -> Tensor:
            return self.cheap(swiglu, [self.w1(x), self.w3(x)], last)

        return self.through(x, body, self.w2, self.cheap)
