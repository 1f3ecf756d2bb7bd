"""Llama 3: grouped-query attention and dense feed-forwards, with Llama 3.1's RoPE scaling."""

from typing import Any

from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig


def _llama(vocab_size: int = 128256, **sizes: Any) -> ModelConfig:
    return ModelConfig(
        vocab_size=vocab_size,
        rope_theta=500000.0,
        rope_scaling="llama3",
        rope_factor=8.0,
        original_seq_len=8192,
        **sizes,
    )


FLAVORS = {
    "tiny": _llama(272, dim=128, n_layers=2, n_heads=4, n_kv_heads=2, hidden_dim=384),
    "debugmodel": _llama(2048, dim=256, n_layers=6, n_heads=16, hidden_dim=768),
    "8B": _llama(dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, hidden_dim=14336),
    "70B": _llama(dim=8192, n_layers=80, n_heads=64, n_kv_heads=8, hidden_dim=28672),
    "405B": _llama(dim=16384, n_layers=126, n_heads=128, n_kv_heads=8, hidden_dim=53248),
}

KEYS = {"hidden_dim": "intermediate_size"}


def from_hf(config: Json) -> Json:
    heads = {"n_kv_heads": config.get("num_key_value_heads"), "head_dim": config.get("head_dim")}
    return hf.read(config, KEYS) | heads


def to_hf(model: ModelConfig) -> Json:
    hf.require_whole_heads(model, "Llama")
    heads = {"num_key_value_heads": model.kv_heads, "head_dim": model.qk_width}
    return hf.write(model, KEYS, "LlamaForCausalLM", "llama") | heads


FAMILY = Family(
    name="llama3",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS | {"n_kv_heads", "head_dim"},
    model_types=("llama",),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=hf.COMMON_RULES,
    torchtitan_paired=("attention.wq.weight", "attention.wk.weight"),
)
