"""The modules that hold weights, each with the rule that initialises it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.nn.init import ONES, ZEROS, Init
from titanlite.ops.norm import rms_norm
from titanlite.ops.quantize import HIGH
from titanlite.ops.quantized_linear import quantized_linear
from titanlite.ops.remake import Cheap


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def own(module: nn.Module, name: str) -> Any:
    """The part of a weight that this rank computes with. That is all of it, unless it was split."""
    shards = getattr(module, "shards", {})
    return shards[name] if name in shards else getattr(module, name)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None
        self.inits = {"weight": Init(std), "bias": ZEROS}
        self.precision = HIGH
        self.lora_scale = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, own(self, "bias"))

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.precision.recipe:
            out = quantized_linear(x, own(self, "weight"), self.precision)
            out = out if bias is None else out + bias
        else:
            out = F.linear(x, own(self, "weight"), bias)
        if self.lora_scale:
            narrow = F.linear(x, own(self, "weight_lora_a")) * self.lora_scale
            out = out + F.linear(narrow, own(self, "weight_lora_b"))
        return out

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]} {self.precision.recipe}".strip()


Last = Callable[[Tensor], Tensor]
Body = Callable[[Tensor, Last], Tensor]
"""Attention or a feed-forward, given its input and the projection to end with."""
Through = Callable[[Tensor, Body, Linear, Cheap], Tensor]


def straight_through(x: Tensor, body: Body, last: Linear, cheap: Cheap) -> Tensor:
    """How a `Body` is applied, unless tensor parallelism splits it."""
    return body(x, last)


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
