"""A pre-norm transformer block, and the class of each of its parts."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from titanlite import plugins
from titanlite.nn.attention import GroupedQueryAttention
from titanlite.nn.block_config import (
    BlockConfig,
    FeedForwardConfig,
    MixerConfig,
    MoEConfig,
    NormConfig,
)
from titanlite.nn.config import DELTA_NET, ZERO_CENTERED
from titanlite.nn.context import ForwardContext
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.gated_delta_net import GatedDeltaNet
from titanlite.nn.latent_attention import LatentAttention
from titanlite.nn.layers import RmsNorm, ZeroCenteredRmsNorm
from titanlite.nn.mixer import Mixer
from titanlite.nn.moe import MoE, router_class
from titanlite.nn.roles import Role


class Block(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = build_norm(config.norm)
        self.attention: Mixer = mixer_class(config.mixer)(config.mixer)
        self.ffn_norm = build_norm(config.norm)
        # Checkpoints know the two kinds under different names.
        self.is_moe = isinstance(config.ffn, MoEConfig)
        if self.is_moe:
            self.moe: MoE = ffn_class(config.ffn)(config.ffn)
        else:
            self.feed_forward: nn.Module = ffn_class(config.ffn)(config.ffn)

    @property
    def ffn(self) -> nn.Module:
        return self.moe if self.is_moe else self.feed_forward

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = x + self.attention(self.attention_norm(x), context)
        return x + self.ffn(self.ffn_norm(x), context)


def mixer_class(config: MixerConfig) -> Any:
    attention = LatentAttention if config.kv_lora_rank else GroupedQueryAttention
    return {"attention": attention, DELTA_NET: GatedDeltaNet, **plugins.MIXERS}[config.kind]


def ffn_class(config: FeedForwardConfig) -> Any:
    return plugins.FEED_FORWARDS.get(config.kind, MoE if config.kind == "moe" else FeedForward)


def build_norm(config: NormConfig) -> nn.Module:
    if config.kind not in plugins.NORMS:
        built_in = ZeroCenteredRmsNorm if config.kind == ZERO_CENTERED else RmsNorm
        return built_in(config.dim, config.eps)
    norm = plugins.NORMS[config.kind](config)
    norm.role = Role.NORM
    return norm


def part_classes(config: BlockConfig) -> Iterator[tuple[str, type]]:
    """Yield each part of such a block as an error would name it, with its class."""
    yield f"the mixer {config.mixer.kind!r}", mixer_class(config.mixer)
    yield f"the feed-forward {config.ffn.kind!r}", ffn_class(config.ffn)
    yield f"the norm {config.norm.kind!r}", plugins.NORMS.get(config.norm.kind, RmsNorm)
    if isinstance(config.ffn, MoEConfig):
        yield f"the router {config.ffn.router.kind!r}", router_class(config.ffn.router)
