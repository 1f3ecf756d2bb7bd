"""The modules that hold weights, each with the rule that initialises it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.nn.init import ONES, ZEROS, Init
from titanlite.ops.norm import rms_norm


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def own(weight: Any) -> Any:
    """The part of a weight that this rank computes with. That is all of it, unless it was split."""
    return weight.to_local() if hasattr(type(weight), "to_local") else weight


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None
        self.inits = {"weight": Init(std), "bias": ZEROS}

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]}"


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, dim: int, init: Init) -> None:
        super().__init__()
        self.weight = parameter(vocab_size, dim)
        self.inits = {"weight": init}

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class RmsNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(dim)
        self.eps = eps
        self.inits = {"weight": ONES}

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
