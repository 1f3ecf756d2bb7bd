"""GLM-4.7-Flash: DeepSeek-V3 with wider heads, under another class's name."""

import dataclasses
from typing import Any

from titanlite.errors import UserError
from titanlite.models import deepseek_v3
from titanlite.models.family import Json
from titanlite.nn.config import ModelConfig


def _flash(**sizes: Any) -> ModelConfig:
    experts = {"n_dense_layers": 1, "num_shared_experts": 1, "score_func": "sigmoid"}
    common = {"route_norm": True, "route_scale": 1.8, "rope_theta": 1e6}
    return ModelConfig.model_validate(common | experts | sizes)


FLAVORS = {
    "tiny": _flash(
        vocab_size=272, dim=128, n_layers=3, n_heads=4, hidden_dim=256,
        kv_lora_rank=32, q_lora_rank=48, qk_nope_head_dim=24, qk_rope_head_dim=8, v_head_dim=32,
        num_experts=8, top_k=2, moe_inter_dim=64,
    ),
    "4.7-Flash": _flash(
        vocab_size=154880, dim=2048, n_layers=47, n_heads=20, hidden_dim=10240,
        kv_lora_rank=512, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256,
        num_experts=64, top_k=4, moe_inter_dim=1536,
    ),
}  # fmt: skip


def from_hf(config: Json) -> Json:
    """transformers places the dense layers by mlp_layer_types, and servers by first_k_dense_replace."""
    fields = deepseek_v3.from_hf({"rms_norm_eps": 1e-5} | config | {"first_k_dense_replace": 1})
    types = config.get("mlp_layer_types")
    if types is None:
        if config.get("first_k_dense_replace", 1) != 1:
            raise UserError("transformers ignores first_k_dense_replace here. Add mlp_layer_types.")
        return fields
    kinds = ["moe" if name == "sparse" else "dense" for name in types]
    if kinds == sorted(kinds):
        return fields | {"n_dense_layers": kinds.count("dense")}
    return fields | {"n_dense_layers": 0, "feed_forwards": kinds}


def to_hf(model: ModelConfig) -> Json:
    types = ["sparse" if n in model.moe_layers else "dense" for n in range(model.n_layers)]
    return deepseek_v3.to_hf(model) | {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "mlp_layer_types": types,
        "first_k_dense_replace": [*types, "sparse"].index("sparse"),
    }


FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY,
    name="glm4_moe_lite",
    flavors=FLAVORS,
    args=deepseek_v3.FAMILY.args - {"score_func"},
    model_types=("glm4_moe_lite",),
    from_hf=from_hf,
    to_hf=to_hf,
    also_reads=(),
)
