"""The decoder that every family uses."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.nn.attention import GroupedQueryAttention, LatentAttention
from titanlite.nn.cache import LayerCache
from titanlite.nn.context import Context, Rotation, RouterStats
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.init import Init
from titanlite.nn.layers import Embedding, RmsNorm, parameter
from titanlite.nn.moe import MoE
from titanlite.nn.rope import rotation
from titanlite.nn.router import Balancing, Router
from titanlite.nn.shape import Shape
from titanlite.nn.unit import Unit
from titanlite.ops.kernels import choose_kernels
from titanlite.ops.loss import linear_loss
from titanlite.ops.remake import Cheap, pinned, remade


class Block(Unit):
    def __init__(self, shape: Shape, layer: int, balancing: Balancing) -> None:
        super().__init__()
        attention = LatentAttention if shape.kv_lora_rank else GroupedQueryAttention
        self.attention_norm = RmsNorm(shape.dim, shape.norm_eps)
        self.attention = attention(shape, layer)
        self.ffn_norm = RmsNorm(shape.dim, shape.norm_eps)
        self.cheap: Cheap = remade
        self.sparse = layer in shape.moe_layers
        if self.sparse:
            self.moe = MoE(shape, layer, balancing)
        else:
            self.feed_forward = FeedForward(shape.dim, shape.hidden_dim, layer)

    @property
    def bulk(self) -> Unit:
        """The routed experts or the dense feed-forward: most of the block's weights.

        It is sharded on its own and held for the whole block, so inside the block it is called
        through `forward`, past FSDP's hooks.
        """
        return self.moe.experts if self.sparse else self.feed_forward

    def compute(
        self, x: Tensor, rotation: Rotation, context: Context
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        first, second = pinned(self.attention_norm), pinned(self.ffn_norm)
        x = x + self.cheap(first, [x], lambda normed: self.attention(normed, rotation, context))
        if not self.sparse:
            return x + self.cheap(second, [x], self.feed_forward.forward), None
        out, stats = self.cheap(second, [x], lambda normed: self.moe(normed, context))
        return x + out, tuple(stats)  # PyTorch 2.11 cannot compile a named one out of a checkpoint.


class Output(nn.Module):
    """The output layer. It owns the loss, so that the loss runs inside FSDP's hooks."""

    def __init__(self, shape: Shape, init: Init) -> None:
        super().__init__()
        self.weight = None if shape.tie_embeddings else parameter(shape.vocab_size, shape.dim)
        self.inits = {"weight": init}

    def forward(
        self, x: Tensor, labels: Tensor | None, context: Context, tied: Tensor | None
    ) -> Tensor:
        weight = self.weight if tied is None else tied
        assert weight is not None
        if labels is None:
            return F.linear(x, weight)
        return linear_loss(
            x.flatten(0, 1), weight, labels.flatten(), context.token_weight, context.kernels
        )


class Decoder(nn.Module):
    def __init__(self, shape: Shape, balancing: Balancing | None = None) -> None:
        super().__init__()
        self.shape = shape
        output_init = Init(shape.dim**-0.5, cutoff=3)
        embedding_init = output_init if shape.tie_embeddings else Init(1.0)
        self.tok_embeddings = Embedding(shape.vocab_size, shape.dim, embedding_init)
        self.layers = nn.ModuleDict(
            {str(i): Block(shape, i, balancing or Balancing()) for i in range(shape.n_layers)}
        )
        self.norm = RmsNorm(shape.dim, shape.norm_eps)
        self.output = Output(shape, output_init)

    def cast_parameters(self, dtype: torch.dtype) -> None:
        """Unlike `to`, this leaves the balancing bias in fp32."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(i): block for i, block in self.layers.items() if isinstance(block, Block)}

    @property
    def routers(self) -> dict[int, Router]:
        return {i: block.moe.router for i, block in self.blocks.items() if block.sparse}

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        context: Context | None = None,
        caches: list[LayerCache] | None = None,
    ) -> Tensor:
        """Map tokens [batch, seq] to logits or, given labels, to their weighted summed loss.

        A pipeline stage may lack either end, and then takes or gives the residual stream.
        """
        x = tokens if tokens.is_floating_point() else self.tok_embeddings(tokens)
        context = context or Context(choose_kernels(x.device, x.dtype, None))
        positions = context.positions
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)[None]
        tables = rotation(self.shape, positions)
        for layer, block in self.blocks.items():
            cache = caches[layer] if caches else None
            x, stats = block(x, tables, dataclasses.replace(context, tally=None, cache=cache))
            if stats is not None and context.tally is not None:
                context.tally.entries.append((layer, RouterStats(*stats)))
        if self.output is None:
            return x
        tied = self.tok_embeddings.weight if self.shape.tie_embeddings else None
        return self.output(self.norm(x), labels, context, tied)
