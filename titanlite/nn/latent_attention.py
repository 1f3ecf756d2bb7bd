"""DeepSeek's multi-head latent attention: all keys and values come from one narrow latent."""

import torch
from torch import Tensor

from titanlite.nn.attention import CausalAttention
from titanlite.nn.block_config import MixerConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.init import Init
from titanlite.nn.layers import Linear, RmsNorm, parameter
from titanlite.nn.mixer import Mixer
from titanlite.nn.projections import project
from titanlite.nn.sharding import Sharding

LATENT_NORM_EPS = 1e-6  # transformers fixes it, whatever the model's other norms use.


class LatentAttention(Mixer):
    # The bottlenecks are not split, because every head reads all of them.
    sharding = Sharding(
        context_parallel=True,
        tensor_parallel=True,
        by_output=("wq", "wq_b", "wkv_b", "sinks"),
        by_input="wo",
        keys_and_values="expand",
    )
    overlaps_transfers = True
    cheap_steps = ("expand",)

    def __init__(self, config: MixerConfig) -> None:
        super().__init__()
        dim, heads, std, bias = config.dim, config.n_heads, config.input_std, config.bias
        self.rope_dim, self.nope_dim = config.rope_dim, config.head_dim - config.rope_dim
        self.v_dim, self.kv_rank = config.v_head_dim, config.kv_lora_rank
        self.q_rank = config.q_lora_rank
        self.wo = Linear(heads * self.v_dim, dim, config.output_std, config.output_bias)
        if self.q_rank:
            self.wq_a = Linear(dim, self.q_rank, std, bias)
            self.q_norm = RmsNorm(self.q_rank, LATENT_NORM_EPS)
            self.wq_b = Linear(self.q_rank, heads * config.head_dim, std)
        else:
            self.wq = Linear(dim, heads * config.head_dim, std)
        self.wkv_a = Linear(dim, self.kv_rank + self.rope_dim, std, bias)
        self.kv_norm = RmsNorm(self.kv_rank, LATENT_NORM_EPS)
        self.wkv_b = Linear(self.kv_rank, heads * (self.nope_dim + self.v_dim), std)
        self.projections = ("wq_a" if self.q_rank else "wq", "wkv_a")
        self.sinks = parameter(heads) if config.sinks else None
        self.inits = {"sinks": Init(config.output_std)}
        self.project = project
        self.attend = CausalAttention(config)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        nope, rope = self.nope_dim, self.rope_dim
        q, kv = self.project(x, self.wq_a if self.q_rank else self.wq, self.wkv_a)
        q = self.wq_b(self.q_norm(q)) if self.q_rank else q
        q_nope, q_rope = q.unflatten(-1, (-1, nope + rope)).split([nope, rope], -1)
        kv = kv.contiguous()  # As a view, it would keep q alive.
        latent, k_rope = kv.split([self.kv_rank, rope], -1)
        q = torch.cat([q_nope, context.rotate(q_rope, interleaved=True)], -1)
        latent = self.kv_norm(latent)
        k_rope = context.rotate(k_rope[:, :, None], interleaved=True)
        k, v = self.expand(latent, k_rope)
        return self.wo(self.attend(q, k, v, context, self.sinks).flatten(2))

    def expand(self, latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
        """Return each head's key and value. All heads share the key's rotated part."""
        kv = self.wkv_b(latent).unflatten(-1, (-1, self.nope_dim + self.v_dim))
        k_nope, v = kv.split([self.nope_dim, self.v_dim], -1)
        return torch.cat([k_nope, k_rope.expand(-1, -1, v.shape[2], -1)], -1), v

    def logit_powers(self) -> dict[str, list[float]]:
        """The key's rotated part is shared, so the query's makes up for it."""
        return {
            "wq_b" if self.q_rank else "wq": [0.5] * self.nope_dim + [1.0] * self.rope_dim,
            "wkv_b": [0.5] * self.nope_dim + [0.0] * self.v_dim,
        }

    def flops_per_token(self, seq_len: int) -> int:
        return self.attend.flops_per_token(seq_len)

    def new_cache(self, length: int, like: Tensor) -> tuple[Tensor, ...]:
        return self.attend.new_cache(length, like)
