"""Mixtral: Llama's attention, and a few wide experts in every layer."""

from typing import Any

from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig


def _mixtral(dim: int, layers: int, heads: int, width: int, **changes: Any) -> ModelConfig:
    common = {"vocab_size": 32000, "n_kv_heads": 8, "rope_theta": 1e6}
    experts = {"num_experts": 8, "top_k": 2, "moe_inter_dim": width, "route_norm": True}
    sizes = {"dim": dim, "n_layers": layers, "n_heads": heads}
    return ModelConfig.model_validate(common | experts | sizes | changes)


FLAVORS = {
    "tiny": _mixtral(128, 2, 4, 128, vocab_size=272, n_kv_heads=2),
    "8x7B": _mixtral(4096, 32, 32, 14336),
    "8x22B": _mixtral(6144, 56, 48, 16384),
}

KEYS = {
    "num_experts": "num_local_experts",
    "top_k": "num_experts_per_tok",
    "moe_inter_dim": "intermediate_size",
}
DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8}


def from_hf(config: Json) -> Json:
    config = DEFAULTS | config
    hf.require(config, "router_jitter_noise", 0)
    fields = hf.read(config, KEYS) | {"attention_bias": False, "route_norm": True}
    fields |= {"n_kv_heads": config["num_key_value_heads"], "head_dim": config.get("head_dim")}
    if window := config.get("sliding_window"):
        fields |= {"sliding_window": window, "layer_types": ["sliding"]}
    return fields


def to_hf(model: ModelConfig) -> Json:
    return hf.write(model, KEYS, "MixtralForCausalLM", "mixtral") | {
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.qk_width,
        "sliding_window": model.sliding_window or None,
    }


EXPERT = "block_sparse_moe.experts.#"
FAMILY = Family(
    name="mixtral",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS | {*KEYS, "n_kv_heads", "head_dim"},
    model_types=("mixtral",),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[
        *hf.COMMON_RULES,
        hf.in_layer("moe.router.gate", "block_sparse_moe.gate"),
        hf.in_layer("moe.experts.w13", (f"{EXPERT}.w1.weight", f"{EXPERT}.w3.weight")),
        hf.in_layer("moe.experts.w2", f"{EXPERT}.w2.weight"),
    ],
)
