"""Qwen3-Next: three layers of Gated DeltaNet to each of gated attention, and a gated shared expert."""

from typing import Any

from titanlite.errors import UserError
from titanlite.models import hf, qwen3
from titanlite.models.family import Family, Json, Rule, Share
from titanlite.nn.config import DELTA_NET, LINEAR_KEYS, ZERO_CENTERED, ModelConfig

ALWAYS = {"norm": ZERO_CENTERED, "qk_norm": True, "attention_gate": True}
SHARED_EXPERT = {"num_shared_experts": 1, "shared_expert_gate": True}
TINY = {
    "vocab_size": 272, "head_dim": 32, "mixers": [DELTA_NET, "attention"],
    "linear_key_heads": 4, "linear_key_dim": 16, "linear_value_heads": 8,
}  # fmt: skip


def hybrid(dim: int, layers: int, heads: int, **changes: Any) -> ModelConfig:
    common = {
        "vocab_size": 151936, "norm_eps": 1e-6, "mixers": [DELTA_NET] * 3 + ["attention"],
        "n_kv_heads": 2, "head_dim": 256, "rope_theta": 1e7, "rope_fraction": 0.25,
        "linear_key_heads": 16, "linear_key_dim": 128, "linear_value_heads": 32,
    }  # fmt: skip
    sizes = {"dim": dim, "n_layers": layers, "n_heads": heads}
    return ModelConfig.model_validate(common | ALWAYS | sizes | changes)


def experts(count: int, top_k: int, width: int) -> Json:
    return qwen3.experts(count, top_k, width) | SHARED_EXPERT


FLAVORS = {
    "tiny": hybrid(128, 2, 4, **TINY, **experts(8, 2, 64)),
    "80B-A3B": hybrid(2048, 48, 16, **experts(512, 10, 512)),
}

LINEAR_NAMES = (
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
)
MIXERS = {"linear_attention": DELTA_NET, "full_attention": "attention"}


def read_mixers(config: Json, keys: dict[str, str]) -> Json:
    """Read `keys`, and everything else but the experts."""
    hf.require(config, "attn_output_gate", True)
    layers, every = config["num_hidden_layers"], config.get("full_attention_interval", 4)
    regular = ["linear_attention" if (n + 1) % every else "full_attention" for n in range(layers)]
    types = config.get("layer_types") or regular
    if len(types) != layers or not MIXERS.keys() >= set(types):
        raise UserError(
            f"layer_types should have {' or '.join(MIXERS)} for each of {layers} layers."
        )
    mixers = [MIXERS[name] for name in (types[:every] if types == regular else types)]
    keys = keys | dict(zip(LINEAR_KEYS, LINEAR_NAMES, strict=True))
    heads = {"n_kv_heads": config["num_key_value_heads"], "head_dim": config.get("head_dim", 256)}
    return hf.read(config, keys, rope_fraction=0.25) | ALWAYS | heads | {"mixers": mixers}


def write_mixers(model: ModelConfig) -> Json:
    is_linear = (model.mixer_of(layer) == DELTA_NET for layer in range(model.n_layers))
    return dict(zip(LINEAR_NAMES, model.linear_sizes, strict=True)) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.qk_width,
        "partial_rotary_factor": model.rope_fraction,
    }


def read_shared_expert(config: Json) -> Json:
    width = config["shared_expert_intermediate_size"]
    if not width:
        raise UserError("shared_expert_intermediate_size should be positive.")
    return SHARED_EXPERT | {"shared_inter_dim": width}


def write_shared_expert(model: ModelConfig) -> Json:
    return {"shared_expert_intermediate_size": model.shared_width}


def from_hf(config: Json) -> Json:
    fields = read_mixers(config, qwen3.MOE_KEYS) | qwen3.read_dense_layers(config)
    return fields | read_shared_expert(config) | {"route_norm": config.get("norm_topk_prob", True)}


def to_hf(model: ModelConfig) -> Json:
    config = hf.write(model, qwen3.MOE_KEYS, "Qwen3NextForCausalLM", "qwen3_next")
    config |= write_mixers(model) | write_shared_expert(model) | qwen3.write_dense_layers(model)
    return config | {"norm_topk_prob": model.route_norm}


def joined(theirs: str, sizes: dict[str, int], groups: int = 1) -> list[Rule]:
    """Return the rules for a tensor of theirs in which each group has so many rows of each of ours."""
    shares = (Share(section, tuple(sizes.values()), groups) for section in range(len(sizes)))
    return [
        hf.in_layer(f"attention.{ours}", f"linear_attn.{theirs}", share=share)
        for ours, share in zip(sizes, shares, strict=True)
    ]


def qkv_rows(model: ModelConfig, prefix: str) -> dict[str, int]:
    sizes = model.linear_sizes
    keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    return {f"{prefix}q": keys, f"{prefix}k": keys, f"{prefix}v": values}


def sized_rules(model: ModelConfig) -> list[Rule]:
    groups, value_heads, key_dim, value_dim, _ = model.linear_sizes
    heads = value_heads // groups
    qkvz = {"in_q": key_dim, "in_k": key_dim, "in_v": heads * value_dim, "in_z": heads * value_dim}
    return [
        *joined("in_proj_qkvz", qkvz, groups),
        *joined("in_proj_ba", {"in_b": heads, "in_a": heads}, groups),
        *joined("conv1d.weight", qkv_rows(model, "conv_")),
    ]


FAMILY = Family(
    name="qwen3_next",
    flavors=FLAVORS,
    args=qwen3.FAMILY.args | {"rope_fraction", "shared_inter_dim"},
    model_types=("qwen3_next",),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[
        *qwen3.FAMILY.rules,
        *hf.feed_forward_rules("moe.shared_experts", "mlp.shared_expert"),
        hf.in_layer("moe.shared_gate", "mlp.shared_expert_gate"),
        *(
            hf.in_layer(f"attention.{name}", f"linear_attn.{name}")
            for name in ("A_log", "dt_bias", "norm", "out_proj")
        ),
    ],
    sized_rules=sized_rules,
)
