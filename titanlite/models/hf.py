"""The parts of Hugging Face's configs and names that the families have in common."""

from collections.abc import Mapping
from typing import Any

from titanlite.errors import UserError
from titanlite.models.family import Json, Rule
from titanlite.nn.config import LINEAR_KEYS, ModelConfig

ROPE_ARGS = {
    "none": set(),
    "llama3": {"rope_factor", "original_seq_len", "low_freq_factor", "high_freq_factor"},
    "yarn": {"rope_factor", "original_seq_len", "beta_fast", "beta_slow", "yarn_truncate"},
}
COMMON_ARGS = frozenset(
    {"vocab_size", "dim", "n_layers", "n_heads", "norm_eps", "tie_embeddings", "attention_bias"}
    | {"mask_documents", "rope_theta", "rope_scaling", *ROPE_ARGS["llama3"], *ROPE_ARGS["yarn"]}
    | {"hidden_dim", "sliding_window", "layer_types", "mixers", "feed_forwards", "norm", "router"}
    | {"scale_qkv_init", "scale_expert_gate_init", "mtp_layers", *LINEAR_KEYS}
)

_REQUIRED = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ROPE_KEYS = {
    "rope_factor": "factor",
    "original_seq_len": "original_max_position_embeddings",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def in_layer(ours: str, theirs: str | tuple[str, ...], **layout: Any) -> Rule:
    names = (theirs,) if isinstance(theirs, str) else theirs
    return Rule(f"layers.*.{ours}", tuple(f"model.layers.*.{name}" for name in names), **layout)


def feed_forward_rules(ours: str, theirs: str) -> list[Rule]:
    pairs = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    return [in_layer(f"{ours}.{a}", f"{theirs}.{b}") for a, b in pairs.items()]


COMMON_RULES = [
    Rule("tok_embeddings", "model.embed_tokens"),
    Rule("norm", "model.norm"),
    Rule("output", "lm_head"),
    in_layer("attention_norm", "input_layernorm"),
    in_layer("ffn_norm", "post_attention_layernorm"),
    *(in_layer(f"attention.w{name}", f"self_attn.{name}_proj") for name in "qkvo"),
    *feed_forward_rules("feed_forward", "mlp"),
    *(in_layer(name, name) for name in ("enorm", "hnorm", "eh_proj")),
    in_layer("head_norm", "shared_head.norm"),
]
SEPARATE_EXPERT_RULES = [
    in_layer("moe.router.gate", "mlp.gate"),
    in_layer("moe.experts.w13", ("mlp.experts.#.gate_proj.weight", "mlp.experts.#.up_proj.weight")),
    in_layer("moe.experts.w2", "mlp.experts.#.down_proj.weight"),
]


QK_NORM_RULES = [in_layer(f"attention.{n}_norm", f"self_attn.{n}_norm") for n in "qk"]


def text_model(config: Json) -> Json:
    """Return the config of a multimodal model's text model, or any other config as it is."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    ids = {name: config[name] for name in _TOKEN_IDS if text.get(name) is None and name in config}
    is_tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return text | ids | {"tie_word_embeddings": bool(is_tied)}


def require(config: Json, key: str, *supported: Any) -> None:
    """Refuse a config whose `key` asks for something that the decoder does not compute."""
    if config.get(key) is not None and config[key] not in supported:
        raise UserError(f"{key} = {config[key]!r} is not supported. It should be {supported[0]!r}.")


def require_whole_heads(model: ModelConfig, architecture: str) -> None:
    """Refuse an n_heads that does not divide dim, as some classes do even with a head_dim."""
    if model.dim % model.n_heads:
        raise UserError(
            f"transformers' {architecture} cannot express n_heads = {model.n_heads}, which does "
            f"not divide dim = {model.dim}."
        )


def read(config: Json, keys: Mapping[str, str], rope_fraction: float | None = None) -> Json:
    """Read the common fields, the rotary ones and `keys`, which maps our names to theirs.

    A class that can rotate a part of each head gives its default `rope_fraction`.
    """
    require(config, "hidden_act", "silu")
    require(config, "mlp_bias", False)
    require(config, "attention_dropout", 0)
    fields = {ours: config[theirs] for ours, theirs in (_REQUIRED | dict(keys)).items()}
    fields["norm_eps"] = config.get("rms_norm_eps", 1e-6)
    fields["tie_embeddings"] = config.get("tie_word_embeddings", False)
    fields["attention_bias"] = config.get("attention_bias", False)
    return fields | _read_rope(config, rope_fraction)


def write(model: ModelConfig, keys: Mapping[str, str], architecture: str, model_type: str) -> Json:
    rope: Json = {_ROPE_KEYS[f]: getattr(model, f) for f in sorted(ROPE_ARGS[model.rope_scaling])}
    if model.rope_scaling == "yarn" and model.mscale:
        rope |= {"mscale": model.mscale, "mscale_all_dim": model.mscale}
    # transformers 4.57 fails on some models whose rope_type is "default".
    rope_scaling = {"rope_type": model.rope_scaling, **rope} if rope else None
    return {
        "architectures": [architecture],
        "model_type": model_type,
        **{theirs: getattr(model, ours) for ours, theirs in (_REQUIRED | dict(keys)).items()},
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "tie_word_embeddings": model.tie_embeddings,
        "attention_bias": model.attention_bias,
        # This is the spelling from before transformers 5, which every version and server reads.
        "rope_theta": model.rope_theta,
        "rope_scaling": rope_scaling,
    }


def _read_rope(config: Json, fraction: float | None) -> Json:
    rope: Json = {"rope_theta": config.get("rope_theta", 10000.0)}
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key) or {}, dict):
        raise UserError(f"{key} is {given!r}. It should be an object with a rope_type, or null.")
    rope |= given
    rope["rope_type"] = kind = str(rope.get("rope_type") or rope.get("type") or "default")
    require(rope, "rope_type", "default", "llama3", "yarn")
    require(rope, "attention_factor", None)
    fields = {"rope_theta": rope["rope_theta"], "rope_scaling": kind.replace("default", "none")}
    if fraction is None:
        require(config | rope, "partial_rotary_factor", 1)
    else:
        fields["rope_fraction"] = (config | rope).get("partial_rotary_factor", fraction)
    if kind == "default":
        return fields
    rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    for name in ROPE_ARGS[kind]:
        if (value := rope.get(_ROPE_KEYS[name])) is not None:
            fields[name] = value
    fields["rope_factor"] = rope["factor"]
    if kind == "yarn" and rope.get("mscale_all_dim"):
        if "kv_lora_rank" not in config or rope.get("mscale") != rope["mscale_all_dim"]:
            raise UserError(
                "mscale_all_dim is supported only in latent attention, equal to mscale."
            )
        fields["mscale"] = rope["mscale_all_dim"]
    return fields
