"""A model's flat keys, expanded into what each part of each block is built from."""

import json
from dataclasses import dataclass
from typing import Any

from titanlite import plugins
from titanlite.nn.config import ZERO_CENTERED, LinearSizes, ModelConfig
from titanlite.nn.init import BASE_STD, depth_std
from titanlite.nn.rope import softmax_scale


@dataclass(frozen=True, kw_only=True)
class PartConfig:
    kind: str
    """The name that the part is registered under."""
    dim: int
    """The width of the residual stream."""
    settings: Any = None
    """A plug-in's own config section, if the part was registered with one."""


@dataclass(frozen=True, kw_only=True)
class NormConfig(PartConfig):
    eps: float


@dataclass(frozen=True, kw_only=True)
class MixerConfig(PartConfig):
    layer: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    """The width of a head's query and key."""
    v_head_dim: int
    rope_dim: int
    """The leading part of a head that `ForwardContext.rotate` rotates."""
    window: int
    """The tokens that a query sees, itself included. 0 is all of them."""
    softmax_scale: float
    bias: bool
    output_bias: bool
    gate: bool
    qk_norm: bool
    qk_norm_scope: str
    norm_eps: float
    norms_are_zero_centered: bool
    sinks: bool
    kv_lora_rank: int
    q_lora_rank: int
    linear: LinearSizes
    input_std: float
    """The initial standard deviation of the projections that read the residual stream."""
    output_std: float
    """That of the projection that writes to it, which is smaller in deeper layers."""


@dataclass(frozen=True, kw_only=True)
class FeedForwardConfig(PartConfig):
    layer: int
    hidden_dim: int
    input_std: float
    output_std: float


@dataclass(frozen=True, kw_only=True)
class RouterConfig(PartConfig):
    num_experts: int
    top_k: int
    score_func: str
    route_norm: bool
    route_scale: float
    num_groups: int
    groups_kept: int
    group_top: int
    """A group scores the sum of this many of its best experts."""
    bias: bool
    std: float


@dataclass(frozen=True, kw_only=True)
class MoEConfig(FeedForwardConfig):
    """The fields that it inherits describe one routed expert."""

    router: RouterConfig
    bias: bool
    swiglu_limit: float
    shared_experts: FeedForwardConfig | None
    shared_expert_gate: bool


@dataclass(frozen=True)
class BlockConfig:
    mixer: MixerConfig
    ffn: FeedForwardConfig
    norm: NormConfig


def block_configs(model: ModelConfig) -> list[BlockConfig]:
    return [
        BlockConfig(_mixer(model, layer), _ffn(model, layer), norm_config(model))
        for layer in range(model.n_blocks)
    ]


def norm_config(model: ModelConfig) -> NormConfig:
    return NormConfig(**_part(model, plugins.NORMS, model.norm), eps=model.norm_eps)


def _part(model: ModelConfig, registry: plugins.Registry, kind: str) -> dict[str, Any]:
    settings = None
    if section := plugins.SECTION_OF_PART.get((registry.kind, kind)):
        values = json.dumps(model.settings.get(section, {}))
        settings = plugins.SECTIONS[section].model_validate_json(values)
    return {"kind": kind, "dim": model.dim, "settings": settings}


def _mixer(model: ModelConfig, layer: int) -> MixerConfig:
    return MixerConfig(
        **_part(model, plugins.MIXERS, model.mixer_of(layer)),
        layer=layer,
        n_heads=model.n_heads,
        n_kv_heads=model.kv_heads,
        head_dim=model.qk_width,
        v_head_dim=model.v_width,
        rope_dim=model.rope_width,
        window=model.window(layer),
        softmax_scale=softmax_scale(model),
        bias=model.attention_bias,
        output_bias=model.attention_bias and model.attention_output_bias,
        gate=model.attention_gate,
        qk_norm=model.qk_norm,
        qk_norm_scope=model.qk_norm_scope,
        norms_are_zero_centered=model.norm == ZERO_CENTERED,
        norm_eps=model.norm_eps,
        sinks=model.sinks,
        kv_lora_rank=model.kv_lora_rank,
        q_lora_rank=model.q_lora_rank,
        linear=model.linear_sizes,
        input_std=depth_std(layer) if model.scale_qkv_init else BASE_STD,
        output_std=depth_std(layer),
    )


def _ffn(model: ModelConfig, layer: int) -> FeedForwardConfig:
    kind = model.feed_forward_of(layer)
    if kind != "moe":
        return _dense(model, layer, kind, model.hidden_dim)
    shared = model.shared_width
    return MoEConfig(
        kind=kind,
        dim=model.dim,
        layer=layer,
        hidden_dim=model.moe_inter_dim,
        input_std=depth_std(layer) if model.scale_expert_gate_init else BASE_STD,
        output_std=depth_std(layer),
        router=_router(model, layer),
        bias=model.moe_bias,
        swiglu_limit=model.swiglu_limit,
        shared_experts=_dense(model, layer, "dense", shared) if shared else None,
        shared_expert_gate=bool(shared) and model.shared_expert_gate,
    )


def _dense(model: ModelConfig, layer: int, kind: str, hidden_dim: int) -> FeedForwardConfig:
    return FeedForwardConfig(
        **_part(model, plugins.FEED_FORWARDS, kind),
        layer=layer,
        hidden_dim=hidden_dim,
        input_std=BASE_STD,
        output_std=depth_std(layer),
    )


def _router(model: ModelConfig, layer: int) -> RouterConfig:
    return RouterConfig(
        **_part(model, plugins.ROUTERS, model.router),
        num_experts=model.num_experts,
        top_k=model.top_k,
        score_func=model.score_func,
        route_norm=model.route_norm,
        route_scale=model.route_scale,
        num_groups=model.num_expert_groups,
        groups_kept=model.num_limited_groups,
        group_top=model.group_top,
        bias=model.moe_bias,
        std=depth_std(layer),
    )
