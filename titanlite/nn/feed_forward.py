"""The dense SwiGLU feed-forward, which also serves as the shared experts."""

from torch import Tensor, nn

from titanlite.nn.block_config import FeedForwardConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.layers import Linear
from titanlite.nn.projections import project
from titanlite.nn.sharding import Sharding
from titanlite.ops.swiglu import swiglu


class FeedForward(nn.Module):
    sharding = Sharding(
        context_parallel=True,
        tensor_parallel=True,
        by_output=("w1", "w3"),
        by_input="w2",
    )
    overlaps_transfers = True
    projections = ("w1", "w3")
    cheap_steps = ("activation",)

    def __init__(self, config: FeedForwardConfig) -> None:
        super().__init__()
        self.w1 = Linear(config.dim, config.hidden_dim, config.input_std)
        self.w3 = Linear(config.dim, config.hidden_dim, config.output_std)
        self.w2 = Linear(config.hidden_dim, config.dim, config.output_std)
        self.project, self.activation = project, swiglu

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.w2(self.activation(*self.project(x, self.w1, self.w3)))
