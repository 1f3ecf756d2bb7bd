"""One of each part of a model, made of PyTorch's own modules. Only some declare their sharding."""

import torch
import torch.nn.functional as F
from torch import nn

from titanlite import extend

PER_TOKEN = extend.Sharding(context_parallel=True, tensor_parallel=True)


class Convolution(extend.Mixer):
    handles = ("attention_bias", "sinks")

    def __init__(self, config):
        super().__init__()
        self.conv = nn.Conv1d(config.dim, config.dim, 3, groups=config.dim)
        self.out = nn.Linear(config.dim, config.dim)

    def forward(self, x, context):
        return self.out(self.conv(F.pad(x.mT, (2, 0))).mT)


class MlpSettings(extend.Section):
    dropout: float = 0.0


class Mlp(nn.Module):
    sharding = extend.Sharding(True, True, by_output=("up",), by_input="down", split_losses=True)

    def __init__(self, config):
        super().__init__()
        self.up = nn.Linear(config.dim, config.hidden_dim)
        self.dropout = nn.Dropout(config.settings.dropout)
        self.down = nn.Linear(config.hidden_dim, config.dim)

    def forward(self, x, context):
        hidden = self.dropout(F.gelu(self.up(x)))
        context.add_loss("mlp_loss", hidden.square(), 1e-3)
        return self.down(hidden)


class EitherOrder(nn.Module):
    """Its backward reaches two weights of one shape in an order that depends on the input."""

    def __init__(self, config):
        super().__init__()
        self.one, self.other = (nn.Linear(config.dim, config.dim) for _ in range(2))

    def forward(self, x, context):
        first, second = (self.one, self.other) if x[0, 0, 0] > 0 else (self.other, self.one)
        return second(first(x).tanh())


class NoisyAttention(extend.Mixer):
    """PyTorch's attention with dropout in it, and more dropout after it."""

    def __init__(self, config):
        super().__init__()
        self.qkv = nn.Linear(config.dim, 3 * config.dim, bias=False)

    def forward(self, x, context):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        chance = 0.3 if self.training else 0.0
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=chance, is_causal=True)
        return F.dropout(out[:, 0], chance)


class LayerNorm(nn.LayerNorm):
    sharding = PER_TOKEN

    def __init__(self, config):
        super().__init__(config.dim, config.eps)


class NoisyNorm(LayerNorm):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.2, self.training)


class RandomScale(extend.RmsNorm):
    def __init__(self, config):
        super().__init__(config.dim, config.eps)
        self.register_buffer("scale", torch.empty(config.dim), persistent=False)
        self.inits["scale"] = extend.Init(1.0)

    def forward(self, x):
        return super().forward(x) * self.scale


class SoftplusRouter(extend.Router):
    def score(self, logits):
        return F.softplus(logits)


extend.register_mixer("convolution", Convolution)
extend.register_mixer("noisy", NoisyAttention)
extend.register_feed_forward("mlp", Mlp, MlpSettings)
extend.register_norm("layer", LayerNorm)
extend.register_norm("noisy", NoisyNorm)
extend.register_norm("random", RandomScale)
extend.register_router("softplus", SoftplusRouter)
sizes = {"vocab_size": 272, "dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 48}
experts = {"num_experts": 4, "top_k": 2, "moe_inter_dim": 16, "router": "softplus"}
parts = {"mixers": ["convolution", "attention"], "feed_forwards": ["mlp", "moe"], "norm": "layer"}
extend.register_family("hybrid", {"tiny": sizes | experts | parts})
extend.register_feed_forward("either_order", EitherOrder)
