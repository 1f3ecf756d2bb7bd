"""GPT-OSS: attention sinks, alternating sliding windows, clamped SwiGLU, and biases everywhere."""

from typing import Any

from titanlite.errors import UserError
from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig

_20B = {
    "vocab_size": 201088,
    "dim": 2880,
    "n_layers": 24,
    "n_heads": 64,
    "n_kv_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "rope_scaling": "yarn",
    "rope_factor": 32.0,
    "yarn_truncate": False,
    "num_experts": 32,
    "top_k": 4,
    "moe_inter_dim": 2880,
    "swiglu_limit": 7.0,
}
ALWAYS = {
    "sinks": True,
    "moe_bias": True,
    "route_norm": True,
    "scale_qkv_init": True,
    "scale_expert_gate_init": True,
}


def _gpt_oss(**changes: Any) -> ModelConfig:
    return ModelConfig.model_validate(_20B | ALWAYS | changes)


FLAVORS = {
    "tiny": _gpt_oss(
        vocab_size=272, dim=128, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=32,
        sliding_window=32, num_experts=8, top_k=2, moe_inter_dim=128,
    ),
    "debugmodel": _gpt_oss(dim=256, n_layers=4, num_experts=8),
    "20b": _gpt_oss(),
    "120b": _gpt_oss(n_layers=36, num_experts=128),
}  # fmt: skip

KEYS = {
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "num_experts": "num_local_experts",
    "top_k": "num_experts_per_tok",
    "moe_inter_dim": "intermediate_size",
}
# transformers' class assumes these where a config.json leaves them out.
DEFAULTS = {"attention_bias": True, "rms_norm_eps": 1e-5, "rope_theta": 150000.0}
DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
# A null would mean the default above, and vLLM reads each of these keys.
UNSCALED_ROPE = {
    "rope_type": "yarn",
    "factor": 1.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 131072,
}


def from_hf(config: Json) -> Json:
    config = DEFAULTS | config
    config["rope_parameters"] = config.get("rope_parameters") or DEFAULT_ROPE
    hf.require(config, "swiglu_alpha", 1.702)
    limit = {"swiglu_limit": config.get("swiglu_limit", 7.0)}
    fields = hf.read(config, KEYS)
    if fields.get("rope_factor") == 1:
        fields = {k: v for k, v in fields.items() if k not in hf.ROPE_ARGS[fields["rope_scaling"]]}
        fields["rope_scaling"] = "none"
    return fields | ALWAYS | _read_windows(config) | limit


def _read_windows(config: Json) -> Json:
    layers, window = config["num_hidden_layers"], config.get("sliding_window", 128) or 0
    alternating = ["full" if layer % 2 else "sliding" for layer in range(layers)]
    types = [
        str(name).removesuffix("_attention") for name in config.get("layer_types") or alternating
    ]
    if len(types) != layers:
        raise UserError(f"layer_types has {len(types)} entries, and there are {layers} layers.")
    if set(types) == {"full"}:
        return {"sliding_window": 0}
    return {"sliding_window": window, "layer_types": [] if types == alternating else types}


def to_hf(model: ModelConfig) -> Json:
    config = hf.write(model, KEYS, "GptOssForCausalLM", "gpt_oss")
    return config | {
        "rope_scaling": config["rope_scaling"] or UNSCALED_ROPE,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.qk_width,
        "sliding_window": model.sliding_window or 128,
        "layer_types": [
            "sliding_attention" if model.window(layer) else "full_attention"
            for layer in range(model.n_layers)
        ],
        "swiglu_limit": model.swiglu_limit or 7.0,
    }


FAMILY = Family(
    name="gpt_oss",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS | {*KEYS, "swiglu_limit"},
    model_types=("gpt_oss",),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[
        *hf.COMMON_RULES,
        hf.in_layer("attention.sinks", "self_attn.sinks"),
        hf.in_layer("moe.router.gate", "mlp.router"),
        hf.in_layer(
            "moe.experts.w13", "mlp.experts.gate_up_proj", transposed=True, interleaved=True
        ),
        hf.in_layer("moe.experts.b13", "mlp.experts.gate_up_proj_bias", interleaved=True),
        hf.in_layer("moe.experts.w2", "mlp.experts.down_proj", transposed=True),
        hf.in_layer("moe.experts.b2", "mlp.experts.down_proj_bias"),
    ],
)
