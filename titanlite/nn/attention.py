"""Grouped-query attention and DeepSeek's latent attention. They differ in how q, k and v arise."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from titanlite.nn.context import Context, Rotation
from titanlite.nn.init import BASE_STD, Init, depth_std
from titanlite.nn.layers import Last, Linear, RmsNorm, Through, own, parameter, straight_through
from titanlite.nn.rope import softmax_scale
from titanlite.nn.shape import Shape
from titanlite.ops.attention import attention, reference_attention
from titanlite.ops.flash import Mask
from titanlite.ops.remake import Cheap, pinned, remade
from titanlite.ops.rope import rotate

Use = Callable[[Tensor, Tensor, Tensor], Tensor]
LATENT_NORM_EPS = 1e-6  # transformers fixes it, whatever the model's other norms use.


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.shape = shape
        self.window = shape.window(layer)
        self.scale = softmax_scale(shape)
        self.wo = Linear(
            shape.n_heads * shape.v_width, shape.dim, depth_std(layer), shape.attention_bias
        )
        self.sinks = parameter(shape.n_heads) if shape.sinks else None
        self.inits = {"sinks": Init(depth_std(layer))}
        self.through: Through = straight_through
        # Context parallelism replaces these two.
        self.place: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda k, v: (k, v)
        self.attend: Callable[..., Tensor] = attention
        self.cheap: Cheap = remade

    def project(self, x: Tensor, rotation: Rotation, use: Use) -> Tensor:
        """Return `use(q, k, v)`. Each is [batch, seq, heads, width]."""
        raise NotImplementedError

    def forward(self, x: Tensor, rotation: Rotation, context: Context) -> Tensor:
        def body(x: Tensor, last: Last) -> Tensor:
            return last(self.project(x, rotation, lambda q, k, v: self._heads(q, k, v, context)))

        return self.through(x, body, self.wo, self.cheap)

    def _heads(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if context.cache is None or context.positions is None:
            mask = Mask(self.window, context.documents)
            out = self.attend(q, k, v, own(self, "sinks"), mask, self.scale, context.kernels)
        else:
            allowed = context.cache.extend(k, v, context.positions, self.window)
            out = reference_attention(q, *context.cache, self.sinks, allowed, self.scale)
        return out.flatten(2)


class GroupedQueryAttention(Attention):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__(shape, layer)
        # torchtitan scales all of GPT-OSS's attention by depth, and only wo in the other families.
        std = depth_std(layer) if shape.sinks else BASE_STD
        self.wq = Linear(shape.dim, shape.n_heads * shape.qk_width, std, shape.attention_bias)
        self.wk = Linear(shape.dim, shape.kv_heads * shape.qk_width, std, shape.attention_bias)
        self.wv = Linear(shape.dim, shape.kv_heads * shape.qk_width, std, shape.attention_bias)
        self.q_norm = RmsNorm(shape.qk_width, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RmsNorm(shape.qk_width, shape.norm_eps) if shape.qk_norm else nn.Identity()

    def project(self, x: Tensor, rotation: Rotation, use: Use) -> Tensor:
        q, k, v = (
            w(x).unflatten(-1, (-1, self.shape.qk_width)) for w in (self.wq, self.wk, self.wv)
        )
        q, k = rotate(self.q_norm(q), *rotation), rotate(self.k_norm(k), *rotation)
        return use(q, *self.place(k, v))


class LatentAttention(Attention):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__(shape, layer)
        queries = shape.n_heads * shape.qk_width
        if shape.q_lora_rank:
            self.wq_a = Linear(shape.dim, shape.q_lora_rank, BASE_STD, shape.attention_bias)
            self.q_norm = RmsNorm(shape.q_lora_rank, LATENT_NORM_EPS)
            self.wq_b = Linear(shape.q_lora_rank, queries, BASE_STD)
        else:
            self.wq = Linear(shape.dim, queries, BASE_STD)
        rank, nope = shape.kv_lora_rank, shape.qk_nope_head_dim
        self.wkv_a = Linear(shape.dim, rank + shape.rope_width, BASE_STD, shape.attention_bias)
        self.kv_norm = RmsNorm(rank, LATENT_NORM_EPS)
        self.wkv_b = Linear(rank, shape.n_heads * (nope + shape.v_width), BASE_STD)

    def project(self, x: Tensor, rotation: Rotation, use: Use) -> Tensor:
        shape = self.shape
        nope, rope = shape.qk_nope_head_dim, shape.rope_width
        q = self.wq_b(self.q_norm(self.wq_a(x))) if shape.q_lora_rank else self.wq(x)
        q_nope, q_rope = q.unflatten(-1, (-1, nope + rope)).split([nope, rope], -1)
        latent, k_rope = self.wkv_a(x).split([shape.kv_lora_rank, rope], -1)
        q = torch.cat([q_nope, rotate(q_rope, *rotation, interleaved=True)], -1)
        narrow = self.kv_norm(latent), rotate(k_rope[:, :, None], *rotation, interleaved=True)
        wkv_b = pinned(self.wkv_b)

        def expand(latent: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
            kv = wkv_b(latent).unflatten(-1, (-1, nope + shape.v_width))
            k_nope, v = kv.split([nope, shape.v_width], -1)
            k = torch.cat([k_nope, k_rope.expand(-1, -1, v.shape[2], -1)], -1)
            return self.place(k, v.contiguous())  # As a view, v would keep all of kv alive.

        return self.cheap(expand, narrow, lambda k, v: use(q, k, v))
