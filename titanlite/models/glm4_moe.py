"""GLM-4.5: DeepSeek-V3's experts, with grouped-query attention that rotates half of each head."""

from typing import Any

from titanlite.errors import UserError
from titanlite.models import deepseek_v3, hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig

ALWAYS = {"score_func": "sigmoid", "attention_output_bias": False}
_AIR = {
    "vocab_size": 151552, "dim": 4096, "n_layers": 46, "hidden_dim": 10944, "n_dense_layers": 1,
    "n_heads": 96, "n_kv_heads": 8, "head_dim": 128, "attention_bias": True,
    "rope_theta": 1e6, "rope_fraction": 0.5,
    "num_experts": 128, "top_k": 8, "moe_inter_dim": 1408, "num_shared_experts": 1, "route_norm": True,
}  # fmt: skip


def _glm(**changes: Any) -> ModelConfig:
    return ModelConfig.model_validate(_AIR | ALWAYS | changes)


FLAVORS = {
    "tiny": _glm(
        vocab_size=272, dim=128, n_layers=3, hidden_dim=256, n_heads=4, n_kv_heads=2, head_dim=32,
        qk_norm=True, num_experts=8, top_k=2, moe_inter_dim=64,
    ),
    "4.5-Air": _glm(),
    "4.5": _glm(
        dim=5120, n_layers=92, hidden_dim=12288, n_dense_layers=3, qk_norm=True,
        num_experts=160, moe_inter_dim=1536, route_scale=2.5,
    ),
}  # fmt: skip

KEYS = deepseek_v3.FFN_KEYS | {
    "qk_norm": "use_qk_norm",
    "route_norm": "norm_topk_prob",
    "num_expert_groups": "n_group",
    "num_limited_groups": "topk_group",
}
DEFAULTS = {"rms_norm_eps": 1e-5, "use_qk_norm": False, "norm_topk_prob": True}


def from_hf(config: Json) -> Json:
    heads = {"n_kv_heads": config["num_key_value_heads"], "head_dim": config.get("head_dim")}
    return hf.read(DEFAULTS | config, KEYS, rope_fraction=0.5) | ALWAYS | heads


def to_hf(model: ModelConfig) -> Json:
    if model.moe_layers and not model.num_shared_experts:
        raise UserError("transformers' Glm4Moe cannot express num_shared_experts = 0.")
    return hf.write(model, KEYS, "Glm4MoeForCausalLM", "glm4_moe") | {
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.qk_width,
        "first_k_dense_replace": model.n_dense_layers if model.moe_layers else model.n_layers,
        "partial_rotary_factor": model.rope_fraction,
        "num_nextn_predict_layers": 0,
    }


FAMILY = Family(
    name="glm4_moe",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS | {*KEYS, "n_kv_heads", "head_dim", "rope_fraction"},
    model_types=("glm4_moe",),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[*hf.COMMON_RULES, *hf.QK_NORM_RULES, *deepseek_v3.MOE_RULES],
    has_balancing_bias=lambda model: True,
)
