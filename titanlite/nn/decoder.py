"""The decoder that every family uses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.nn.block import Block, build_norm
from titanlite.nn.block_config import block_configs, norm_config
from titanlite.nn.config import ModelConfig
from titanlite.nn.context import ForwardContext, Outputs
from titanlite.nn.init import Init
from titanlite.nn.layers import Embedding, parameter
from titanlite.nn.mtp import MtpBlock
from titanlite.nn.part_checks import check_construction
from titanlite.nn.roles import Role
from titanlite.nn.rope import rotation
from titanlite.nn.router import Router
from titanlite.nn.sharding import Sharding
from titanlite.ops.backends import pytorch_kernels
from titanlite.ops.loss import linear_loss
from titanlite.ops.side_losses import with_losses


class LossInputs(NamedTuple):
    """What an extra loss term is given. The logits would be `hidden @ weight.T`."""

    hidden: Tensor
    """[batch, seq, dim], after the last norm."""
    weight: Tensor
    """[vocabulary, dim]."""
    labels: Tensor
    """[batch, seq]. One that does not count, as in a prompt or in padding, is negative."""


class ExtraLoss(NamedTuple):
    """A plug-in's loss term. `add` also takes the job's config."""

    add: Callable[..., None]
    sharding: Sharding


class Output(nn.Module):
    """The output layer. It owns the loss, so that the whole logits need never exist."""

    role = Role.HEAD

    def __init__(self, config: ModelConfig, init: Init) -> None:
        super().__init__()
        self.weight = None if config.tie_embeddings else parameter(config.vocab_size, config.dim)
        self.inits = {"weight": init}
        self.extra_losses: list[Callable[[LossInputs, ForwardContext], None]] = []
        self.z_loss_coeff = self.mtp_loss_coeff = 0.0
        self.reports_peak = False

    def forward(
        self,
        x: Tensor,
        labels: Tensor | None,
        context: ForwardContext,
        tied: Tensor | None,
        *deeper: Tensor,
    ) -> Tensor:
        """`deeper` has a hidden state for each depth of multi-token prediction."""
        weight = self.weight if tied is None else tied
        assert weight is not None
        if labels is None:
            return F.linear(x, weight)
        for add_loss in self.extra_losses if self.training else ():
            add_loss(LossInputs(x, weight, labels), context)
        scale = context.token_weight if context.label_weight is None else context.label_weight
        z_coeff = self.z_loss_coeff if self.training else 0.0
        need_peak = self.reports_peak and self.training
        loss, by_token, z_loss, context.outputs.logit_peak = linear_loss(
            x.flatten(0, 1), weight, labels.flatten(), scale, context.kernels, z_coeff, need_peak
        )
        context.outputs.token_losses = by_token.view_as(labels)
        if z_loss is not None:
            context.outputs.add_stat("output_z_loss", z_loss)
        if deeper:
            mtp_loss = _mean_over_depths(deeper, weight, context)
            context.outputs.add_stat("mtp_loss", mtp_loss.detach())
            loss = with_losses(loss, [self.mtp_loss_coeff * mtp_loss])
        return loss


def _mean_over_depths(deeper: Sequence[Tensor], weight: Tensor, context: ForwardContext) -> Tensor:
    losses = [
        linear_loss(x.flatten(0, 1), weight, labels.flatten(), scale, context.kernels).total
        for x, (_, labels, scale) in zip(deeper, context.ahead, strict=True)
    ]
    return torch.stack(losses).mean()


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        output_init = Init(config.dim**-0.5, cutoff=3)
        embedding_init = output_init if config.tie_embeddings else Init(1.0)
        self.tok_embeddings = Embedding(config.vocab_size, config.dim, embedding_init)
        self.layers = nn.ModuleDict()
        for layer, each in enumerate(block_configs(config)):
            self.layers[str(layer)] = Block(each) if layer < config.n_layers else MtpBlock(each)
        self.norm = build_norm(norm_config(config))
        self.output = Output(config, output_init)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        context: ForwardContext | None = None,
        caches: Sequence[tuple[Tensor, ...]] | None = None,
    ) -> Tensor:
        """Map tokens [batch, seq] to logits or, given labels, to their weighted summed loss.

        Backward also minimises the layers' named losses, and `context.outputs` gets their
        statistics. A pipeline stage may lack either end, and then takes or gives the residual stream.
        """
        x = tokens if tokens.is_floating_point() else self.tok_embeddings(tokens)
        context = self._with_positions(context, x)
        for layer, block in self.blocks.items():
            if layer < self.config.n_layers:
                outputs, cache = Outputs(), caches[layer] if caches else None
                x = block(x, replace(context, outputs=outputs, cache=cache))
                context.outputs.add(outputs.take_losses(), outputs.stats, prefix=f"{layer}/")
        if self.output is not None:
            x = self.norm(x)
            table = self.tok_embeddings.table() if self.config.reuses_embedding else None
            deeper = self._predict_ahead(x, table, context) if table is not None else []
            x = self.output(
                x, labels, context, table if self.config.tie_embeddings else None, *deeper
            )
        return with_losses(x, list(context.outputs.take_losses().values()))

    def _predict_ahead(self, x: Tensor, table: Tensor, context: ForwardContext) -> list[Tensor]:
        hidden = []
        for layer, ahead in enumerate(context.ahead, self.config.n_layers):
            outputs, embedding = Outputs(), F.embedding(ahead.tokens, table).to(x.dtype)
            x = self.blocks[layer](torch.cat([embedding, x], -1), replace(context, outputs=outputs))
            hidden.append(x)
            # With no weight, not even these layers' balancing may reach the model below.
            losses = outputs.take_losses()
            losses = losses if self.output.mtp_loss_coeff else {}
            context.outputs.add(losses, outputs.stats, prefix=f"{layer}/")
        return hidden

    def _with_positions(self, context: ForwardContext | None, x: Tensor) -> ForwardContext:
        context = context or ForwardContext(pytorch_kernels(x.device, x.dtype))
        positions = context.positions
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)[None]
        return replace(context, positions=positions, rotation=rotation(self.config, positions))

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(i): block for i, block in self.layers.items() if isinstance(block, Block)}

    @property
    def routers(self) -> dict[int, Router]:
        return {i: block.moe.router for i, block in self.blocks.items() if block.is_moe}

    def cast_parameters(self, dtype: torch.dtype) -> None:
        """Unlike `to`, this leaves buffers such as the balancing bias in fp32."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)


def meta_decoder(config: ModelConfig) -> Decoder:
    """Build the model with no memory behind its weights."""
    with torch.device("meta"):
        model = Decoder(config)
    check_construction(model)
    return model
