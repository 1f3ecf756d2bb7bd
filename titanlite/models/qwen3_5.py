"""Qwen3.5's text model, dense and mixture-of-experts: Qwen3-Next, with its weights stored otherwise."""

from typing import Any

from titanlite.models import hf, qwen3, qwen3_next
from titanlite.models.family import Family, Json, Rule
from titanlite.models.qwen3_next import experts, joined, qkv_rows
from titanlite.nn.config import ModelConfig


def _qwen(dim: int, layers: int, heads: int, kv: int, values: int, **others: Any) -> ModelConfig:
    sizes = {"vocab_size": 248320, "n_kv_heads": kv, "linear_value_heads": values}
    return qwen3_next.hybrid(dim, layers, heads, **sizes, **others)


FLAVORS = {
    "tiny": qwen3_next.FLAVORS["tiny"],
    "0.8B": _qwen(1024, 24, 8, 2, 16, hidden_dim=3584, tie_embeddings=True),
    "2B": _qwen(2048, 24, 8, 2, 16, hidden_dim=6144, tie_embeddings=True),
    "4B": _qwen(2560, 32, 16, 4, 32, hidden_dim=9216, tie_embeddings=True),
    "9B": _qwen(4096, 32, 16, 4, 32, hidden_dim=12288),
    "27B": _qwen(5120, 64, 24, 4, 48, hidden_dim=17408),
    "35B-A3B": _qwen(2048, 40, 16, 2, 32, **experts(256, 8, 512)),
    "122B-A10B": _qwen(3072, 48, 32, 2, 64, **experts(256, 8, 1024)),
    "397B-A17B": _qwen(4096, 60, 32, 2, 64, **experts(512, 10, 1024)),
}
DENSE, MOE = "qwen3_5_text", "qwen3_5_moe_text"


def from_hf(config: Json) -> Json:
    if config["model_type"] == DENSE:
        return qwen3_next.read_mixers(config, qwen3.DENSE_KEYS)
    hf.require(config, "mlp_only_layers", [])
    fields = qwen3_next.read_mixers(config, qwen3.MOE_KEYS)
    return fields | qwen3_next.read_shared_expert(config) | {"route_norm": True}


def to_hf(model: ModelConfig) -> Json:
    mixers = qwen3_next.write_mixers(model)
    if not model.num_experts:
        return hf.write(model, qwen3.DENSE_KEYS, "Qwen3_5ForCausalLM", DENSE) | mixers
    config = hf.write(model, qwen3.MOE_KEYS, "Qwen3_5MoeForCausalLM", MOE)
    return config | mixers | qwen3_next.write_shared_expert(model)


def sized_rules(model: ModelConfig) -> list[Rule]:
    return [
        *joined("in_proj_qkv", qkv_rows(model, "in_")),
        *joined("conv1d.weight", qkv_rows(model, "conv_")),
    ]


FAMILY = Family(
    name="qwen3_5",
    flavors=FLAVORS,
    args=qwen3_next.FAMILY.args - {"route_norm"},
    model_types=(DENSE, MOE),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[
        *qwen3_next.FAMILY.rules,
        *(hf.in_layer(f"attention.in_{name}", f"linear_attn.in_proj_{name}") for name in "zab"),
    ],
    sized_rules=sized_rules,
)
