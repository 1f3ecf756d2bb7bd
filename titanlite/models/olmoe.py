"""OLMoE: many narrow experts, and one norm over all heads' queries and one over their keys."""

from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig

ALWAYS: Json = {"qk_norm": True, "qk_norm_scope": "all_heads"}
FLAVORS = {
    "tiny": ModelConfig(
        vocab_size=272, dim=128, n_layers=2, n_heads=4,
        num_experts=8, top_k=2, moe_inter_dim=128, **ALWAYS,
    ),
    "1B-7B": ModelConfig(
        vocab_size=50304, dim=2048, n_layers=16, n_heads=16,
        num_experts=64, top_k=8, moe_inter_dim=1024, **ALWAYS,
    ),
}  # fmt: skip

KEYS = {
    "num_experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "moe_inter_dim": "intermediate_size",
    "route_norm": "norm_topk_prob",
}
DEFAULTS = {"rms_norm_eps": 1e-5, "norm_topk_prob": False}


def from_hf(config: Json) -> Json:
    hf.require(config, "clip_qkv", None)
    heads = {"n_kv_heads": config.get("num_key_value_heads")}
    return hf.read(DEFAULTS | config, KEYS) | ALWAYS | heads


def to_hf(model: ModelConfig) -> Json:
    # By default the class takes token 1 for padding, whose embedding then gets no gradient.
    extra = {"num_key_value_heads": model.kv_heads, "pad_token_id": None}
    return hf.write(model, KEYS, "OlmoeForCausalLM", "olmoe") | extra


FAMILY = Family(
    name="olmoe",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS | {*KEYS, "n_kv_heads"},
    model_types=("olmoe",),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[*hf.COMMON_RULES, *hf.SEPARATE_EXPERT_RULES, *hf.QK_NORM_RULES],
)
