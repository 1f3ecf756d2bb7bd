"""Qwen3, dense and mixture-of-experts: Llama's attention with a norm on each query and key."""

from typing import Any

from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig


def _qwen(dim: int, layers: int, heads: int, **changes: Any) -> ModelConfig:
    common = {
        "vocab_size": 151936,
        "n_kv_heads": 8,
        "head_dim": 128,
        "norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    sizes = {"dim": dim, "n_layers": layers, "n_heads": heads, "qk_norm": True}
    return ModelConfig.model_validate(common | sizes | changes)


def experts(count: int, top_k: int, width: int) -> Json:
    return {"num_experts": count, "top_k": top_k, "moe_inter_dim": width, "route_norm": True}


FLAVORS = {
    "tiny": _qwen(128, 2, 4, vocab_size=272, n_kv_heads=2, head_dim=32, **experts(8, 2, 128)),
    "debugmodel": _qwen(256, 8, 16, vocab_size=2048, hidden_dim=3072, tie_embeddings=True),
    "debugmodel_moe": _qwen(256, 8, 16, vocab_size=2048, **experts(64, 8, 768)),
    "0.6B": _qwen(1024, 28, 16, hidden_dim=3072, tie_embeddings=True),
    "1.7B": _qwen(2048, 28, 16, hidden_dim=6144, tie_embeddings=True),
    "4B": _qwen(2560, 36, 32, hidden_dim=9728, tie_embeddings=True),
    "8B": _qwen(4096, 36, 32, hidden_dim=12288),
    "14B": _qwen(5120, 40, 40, hidden_dim=17408),
    "32B": _qwen(5120, 64, 64, hidden_dim=25600),
    "30B-A3B": _qwen(2048, 48, 32, n_kv_heads=4, **experts(128, 8, 768)),
    "235B-A22B": _qwen(4096, 94, 64, n_kv_heads=4, rope_theta=5e6, **experts(128, 8, 1536)),
}

DENSE_KEYS = {"hidden_dim": "intermediate_size"}
MOE_KEYS = {
    "num_experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "moe_inter_dim": "moe_intermediate_size",
}


def from_hf(config: Json) -> Json:
    hf.require(config, "use_sliding_window", False)
    fields = {"n_kv_heads": config["num_key_value_heads"], "qk_norm": True}
    if config["model_type"] == "qwen3":
        return hf.read(config, DENSE_KEYS) | fields | {"head_dim": config.get("head_dim", 128)}
    if "num_local_experts" in config:  # This is transformers 5's name for num_experts.
        config = {"num_experts": config["num_local_experts"]} | config
    fields |= {
        "head_dim": config.get("head_dim"),
        "route_norm": config.get("norm_topk_prob", False),
    }
    return hf.read(config, MOE_KEYS) | fields | read_dense_layers(config)


def read_dense_layers(config: Json) -> Json:
    every, dense = config.get("decoder_sparse_step") or 1, config.get("mlp_only_layers") or []
    layers = range(config["num_hidden_layers"])
    kinds = ["dense" if layer in dense or (layer + 1) % every else "moe" for layer in layers]
    if "dense" not in kinds:
        return {}
    return {"feed_forwards": kinds, "hidden_dim": config["intermediate_size"]}


def write_dense_layers(model: ModelConfig) -> Json:
    dense = [layer for layer in range(model.n_layers) if layer not in model.moe_layers]
    return {"mlp_only_layers": dense, "intermediate_size": model.hidden_dim} if dense else {}


def to_hf(model: ModelConfig) -> Json:
    heads = {"num_key_value_heads": model.kv_heads, "head_dim": model.qk_width}
    if not model.num_experts:
        return hf.write(model, DENSE_KEYS, "Qwen3ForCausalLM", "qwen3") | heads
    config = hf.write(model, MOE_KEYS, "Qwen3MoeForCausalLM", "qwen3_moe")
    return config | write_dense_layers(model) | heads | {"norm_topk_prob": model.route_norm}


FAMILY = Family(
    name="qwen3",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS | {*DENSE_KEYS, *MOE_KEYS, "n_kv_heads", "head_dim", "route_norm"},
    model_types=("qwen3", "qwen3_moe"),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[*hf.COMMON_RULES, *hf.SEPARATE_EXPERT_RULES, *hf.QK_NORM_RULES],
)
