"""The small modules that hold weights, each with the rule that initialises it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.nn.init import ONES, ZEROS, Init
from titanlite.nn.roles import Role
from titanlite.nn.sharding import PER_TOKEN
from titanlite.ops.norm import rms_norm, zero_centered_rms_norm


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Linear(nn.Linear):
    """A linear layer whose weight starts normal with deviation `std`, and whose bias starts at 0."""

    lies_side_by_side = False
    """Whether a pass finds its weight next to those of its module's other `projections`."""
    keeps_precision = False
    """Whether it is too sensitive to be computed in 8 bits."""

    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.inits = {"weight": Init(std), "bias": ZEROS}

    def reset_parameters(self) -> None:
        """Do nothing: `inits` fills the weights, once they are sharded."""


class Embedding(nn.Module):
    role = Role.EMBEDDING

    def __init__(self, vocab_size: int, dim: int, init: Init) -> None:
        super().__init__()
        self.weight = parameter(vocab_size, dim)
        self.inits = {"weight": init}

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)

    def table(self) -> Tensor:
        """Return the weight for its uses after the last layer, which a pipeline has elsewhere."""
        return self.weight


class RmsNorm(nn.Module):
    role = Role.NORM
    sharding = PER_TOKEN

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(dim)
        self.eps = eps
        self.inits = {"weight": ONES}

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ZeroCenteredRmsNorm(RmsNorm):
    """It scales by `1 + weight`, so weight decay draws the scale to 1."""

    sharding = PER_TOKEN

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__(dim, eps)
        self.inits = {"weight": ZEROS}

    def forward(self, x: Tensor) -> Tensor:
        return zero_centered_rms_norm(x, self.weight, self.eps)


class AllHeadsRmsNorm(RmsNorm):
    """One norm over all heads of [batch, seq, heads, width], which tensor parallelism may split."""

    def forward(self, x: Tensor) -> Tensor:
        scale = (self.mean_square(x) + self.eps).rsqrt()[..., None, None]
        return (x * scale * self.weight.view(x.shape[2:])).to(x.dtype)

    def mean_square(self, x: Tensor) -> Tensor:
        return x.float().square().mean((2, 3))
