"""Causal softmax attention, and the grouped-query mixer that most families use."""

import torch
from torch import Tensor, nn

from titanlite.nn.block_config import MixerConfig
from titanlite.nn.context import ATTENTION_PEAK, ForwardContext
from titanlite.nn.init import Init
from titanlite.nn.layers import AllHeadsRmsNorm, Linear, RmsNorm, ZeroCenteredRmsNorm, parameter
from titanlite.nn.mixer import Mixer
from titanlite.nn.projections import project
from titanlite.nn.sharding import Sharding
from titanlite.ops.attention.causal import attention, attention_and_peaks, reference_attention
from titanlite.ops.attention.flash import Mask


class CausalAttention(nn.Module):
    """Attention itself, with the layer's window, the masks of documents and the cache."""

    reports_peaks = False

    def __init__(self, config: MixerConfig) -> None:
        super().__init__()
        self.config = config

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext, sinks: Tensor | None = None
    ) -> Tensor:
        """The sinks are [heads]. The other tensors and the result are [batch, seq, heads, width]."""
        window, scale = self.config.window, self.config.softmax_scale
        if context.cache is None:
            mask = Mask(window, context.documents)
            if not (self.reports_peaks and self.training):
                return attention(q, k, v, sinks, mask, scale, context.kernels)
            out, peaks = attention_and_peaks(q, k, v, sinks, mask, scale, context.kernels)
            context.outputs.add_stat(ATTENTION_PEAK, peaks)
            return out

        assert context.positions is not None
        (keys, values), (positions,) = context.cache, context.positions
        keys[:, positions], values[:, positions] = k, v
        distance = positions[:, None] - torch.arange(keys.shape[1], device=k.device)
        allowed = (distance >= 0) & (distance < (window or keys.shape[1]))
        return reference_attention(q, keys, values, sinks, allowed[None, None], scale)

    def flops_per_token(self, seq_len: int) -> int:
        """As torchtitan does, count the whole row or window, with no discount for causality."""
        config = self.config
        keys = min(config.window or seq_len, seq_len)
        return 6 * config.n_heads * (config.head_dim + config.v_head_dim) * keys

    def new_cache(self, length: int, like: Tensor) -> tuple[Tensor, ...]:
        widths = self.config.head_dim, self.config.v_head_dim
        return tuple(like.new_zeros(1, length, self.config.n_kv_heads, n) for n in widths)


class GroupedQueryAttention(Mixer):
    sharding = Sharding(
        context_parallel=True,
        tensor_parallel=True,
        by_output=("wq", "wk", "wv", "sinks"),
        by_input="wo",
    )
    overlaps_transfers = True
    # Subclasses inherit this, and their own forward would not expect attention_gate's wider wq.
    handles = ("attention_bias", "qk_norm", "sinks", "sliding_window", "mask_documents")
    projections = ("wq", "wk", "wv")

    def __init__(self, config: MixerConfig) -> None:
        super().__init__()
        dim, width, std, bias = config.dim, config.head_dim, config.input_std, config.bias
        self.head_dim, self.is_gated = width, config.gate
        self.wo = Linear(config.n_heads * width, dim, config.output_std, config.output_bias)
        self.wq = Linear(dim, config.n_heads * width * (2 if config.gate else 1), std, bias)
        self.wk = Linear(dim, config.n_kv_heads * width, std, bias)
        self.wv = Linear(dim, config.n_kv_heads * width, std, bias)
        self.q_norm = _qk_norm(config, config.n_heads)
        self.k_norm = _qk_norm(config, config.n_kv_heads)
        self.sinks = parameter(config.n_heads) if config.sinks else None
        self.inits = {"sinks": Init(config.output_std)}
        self.project = project
        self.attend = CausalAttention(config)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        q, k, v = self.project(x, self.wq, self.wk, self.wv)
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)) for each in (q, k, v))
        if self.is_gated:  # Each head's query is followed by its gate.
            q, gate = q.unflatten(2, (-1, 2)).unbind(3)
        q = context.rotate(self.q_norm(q))
        k = context.rotate(self.k_norm(k))
        v = v.contiguous()  # As a view, v would keep the whole merged projection alive.
        out = self.attend(q, k, v, context, self.sinks)
        return self.wo((out * gate.sigmoid() if self.is_gated else out).flatten(2))

    def logit_powers(self) -> dict[str, list[float]]:
        config = self.attend.config
        if config.qk_norm:
            return {}
        gate = [0.0] * self.head_dim if self.is_gated else []
        if config.n_kv_heads < config.n_heads:  # A key that shrank would shrink other heads too.
            return {"wq": [1.0] * self.head_dim + gate}
        return {"wq": [0.5] * self.head_dim + gate, "wk": [0.5] * self.head_dim}

    def flops_per_token(self, seq_len: int) -> int:
        return self.attend.flops_per_token(seq_len)

    def new_cache(self, length: int, like: Tensor) -> tuple[Tensor, ...]:
        return self.attend.new_cache(length, like)


def _qk_norm(config: MixerConfig, heads: int) -> nn.Module:
    if not config.qk_norm:
        return nn.Identity()
    if config.qk_norm_scope == "all_heads":
        return AllHeadsRmsNorm(heads * config.head_dim, config.norm_eps)
    norm = ZeroCenteredRmsNorm if config.norms_are_zero_centered else RmsNorm
    return norm(config.head_dim, config.norm_eps)
