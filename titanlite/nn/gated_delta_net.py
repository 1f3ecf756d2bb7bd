"""Gated DeltaNet (arXiv:2412.06464), as in Qwen3-Next: linear attention with a state of fixed size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.nn.block_config import MixerConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.init import Init, seed_of
from titanlite.nn.layers import Linear, RmsNorm, parameter
from titanlite.nn.mixer import Heads, Mixer
from titanlite.nn.projections import project
from titanlite.nn.sharding import Sharding
from titanlite.ops.delta_rule.gated import FORGET, continue_from, delta_rule, forward_flops
from titanlite.ops.norm import l2_norm
from titanlite.ops.short_conv import short_conv
from titanlite.ops.swiglu import swiglu

L2_EPS = 1e-6
PROJECTIONS = ("in_q", "in_k", "in_v", "in_z", "in_a", "in_b")


class GatedDeltaNet(Mixer):
    sharding = Sharding(
        context_parallel=True,
        tensor_parallel=True,
        by_output=(*PROJECTIONS, "conv_q", "conv_k", "conv_v", "A_log", "dt_bias"),
        by_input="out_proj",
        by_heads="mix",
    )
    overlaps_transfers = True
    op = "delta_rule"
    projections = PROJECTIONS
    cheap_steps = ("activation",)

    def __init__(self, config: MixerConfig) -> None:
        super().__init__()
        self.sizes = sizes = config.linear
        dim, std = config.dim, config.input_std
        keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
        self.in_q, self.in_k = Linear(dim, keys, std), Linear(dim, keys, std)
        self.in_v, self.in_z = Linear(dim, values, std), Linear(dim, values, std)
        self.in_a, self.in_b = (Linear(dim, sizes.value_heads, std) for _ in range(2))
        self.in_a.keeps_precision = self.in_b.keeps_precision = True
        self.conv_q, self.conv_k, self.conv_v = (
            parameter(width, 1, sizes.conv_width) for width in (keys, keys, values)
        )
        self.A_log, self.dt_bias = parameter(sizes.value_heads), parameter(sizes.value_heads)
        self.norm = RmsNorm(sizes.value_dim, config.norm_eps)
        self.out_proj = Linear(values, dim, config.output_std)
        self.inits = {"A_log": _LogRates(1.0), "dt_bias": _TimeSteps(1.0)}
        self.inits |= {f"conv_{name}": Init((3 * sizes.conv_width) ** -0.5) for name in "qkv"}
        self.project, self.activation = project, swiglu

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        q, k, v, z, a, b = self.project(x, *(getattr(self, name) for name in PROJECTIONS))
        g = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        weights = self.conv_q, self.conv_k, self.conv_v
        out = self.mix((q, k, v, g, b.float().sigmoid()), weights, context)
        return self.out_proj(self.activation(z, self.norm(out).flatten(2)))

    def mix(
        self, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], context: ForwardContext
    ) -> Tensor:
        """Here tokens meet, head by head. Neither step reaches back past a position 0."""
        (*qkv, g, beta), positions, sizes = inputs, context.positions, self.sizes
        assert positions is not None
        state, *pasts = context.cache or (None,) * 4
        q, k, v = (
            short_conv(x, weight[:, 0], positions, past)
            for x, weight, past in zip(qkv, weights, pasts, strict=True)
        )
        q = l2_norm(q.unflatten(-1, (-1, sizes.key_dim)), sizes.key_dim**-0.5, L2_EPS)
        k = l2_norm(k.unflatten(-1, (-1, sizes.key_dim)), 1.0, L2_EPS)
        v = v.unflatten(-1, (-1, sizes.value_dim))
        g = torch.where(positions[..., None] == 0, FORGET, g)
        if state is None:
            return delta_rule(q, k, v, g, beta, context.kernels.delta_rule)
        return continue_from(state, q, k, v, g, beta)

    @staticmethod
    def heads_to_split(config: MixerConfig) -> Heads:
        count, name = config.linear.key_heads, "key heads of Gated DeltaNet"
        return Heads(count, count, name, name)

    def flops_per_token(self, seq_len: int) -> int:
        return 3 * forward_flops(self.sizes.value_heads, self.sizes.key_dim, self.sizes.value_dim)

    def new_cache(self, length: int, like: Tensor) -> tuple[Tensor, ...]:
        sizes, convs = self.sizes, (self.conv_q, self.conv_k, self.conv_v)
        shape = 1, sizes.value_heads, sizes.key_dim, sizes.value_dim
        pasts = (like.new_zeros(1, sizes.conv_width - 1, len(conv)) for conv in convs)
        return like.new_zeros(shape, dtype=torch.float32), *pasts


def _uniform(low: float, high: float, shape: tuple[int, ...], key: str) -> Tensor:
    generator = torch.Generator().manual_seed(seed_of(key))
    return torch.empty(shape).uniform_(low, high, generator=generator)


class _LogRates(Init):
    """As in Mamba-2, the rates of decay start uniform from 1 to 16."""

    def draw(self, shape: tuple[int, ...], key: str, device: torch.device) -> Tensor:
        return _uniform(1, 16, shape, key).log()


class _TimeSteps(Init):
    """Their softplus starts log-uniform from 0.001 to 0.1, so some heads remember for long."""

    def draw(self, shape: tuple[int, ...], key: str, device: torch.device) -> Tensor:
        return _uniform(math.log(0.001), math.log(0.1), shape, key).exp().expm1().log()
