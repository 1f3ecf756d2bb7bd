"""DeepSeek: latent attention, leading dense layers, shared experts and group-limited routing.

With softmax scores it is Hugging Face's DeepseekV2. With sigmoid scores it is DeepseekV3, which
also has the balancing bias.
"""

from typing import Any

from titanlite.errors import UserError
from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import ModelConfig


def _deepseek(**sizes: Any) -> ModelConfig:
    common: Json = {
        "vocab_size": 102400,
        "kv_lora_rank": 512,
        "n_dense_layers": 1,
        "num_shared_experts": 2,
    }
    return ModelConfig(rope_scaling="yarn", rope_factor=40.0, **(common | sizes))


FLAVORS = {
    "tiny": _deepseek(
        vocab_size=272, dim=128, n_layers=3, n_heads=4, hidden_dim=256, mscale=1.0,
        kv_lora_rank=32, q_lora_rank=64, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16,
        num_experts=8, top_k=2, moe_inter_dim=64, num_shared_experts=1,
        score_func="sigmoid", route_norm=True, num_expert_groups=4, num_limited_groups=2,
    ),
    "debugmodel": _deepseek(
        vocab_size=2048, dim=256, n_layers=6, n_heads=16, hidden_dim=1024, mscale=0.7,
        num_experts=8, top_k=3, moe_inter_dim=256,
    ),
    "16B": _deepseek(
        dim=2048, n_layers=27, n_heads=16, hidden_dim=10944, mscale=0.7, mask_documents=True,
        num_experts=64, top_k=6, moe_inter_dim=1408,
    ),
    "236B": _deepseek(
        dim=5120, n_layers=60, n_heads=128, hidden_dim=12288, mscale=1.0, mask_documents=True,
        q_lora_rank=1536, num_experts=160, top_k=6, moe_inter_dim=1536,
        route_scale=16.0, num_expert_groups=8, num_limited_groups=3,
    ),
    "671B": _deepseek(
        vocab_size=129280, dim=7168, n_layers=61, n_heads=128, hidden_dim=18432, mscale=1.0,
        mask_documents=True, q_lora_rank=1536, n_dense_layers=3,
        num_experts=256, top_k=8, moe_inter_dim=2048, num_shared_experts=1, score_func="sigmoid",
        route_norm=True, route_scale=2.5, num_expert_groups=8, num_limited_groups=4,
    ),
}  # fmt: skip

FFN_KEYS = {
    "hidden_dim": "intermediate_size",
    "num_experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "moe_inter_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "n_dense_layers": "first_k_dense_replace",
    "route_scale": "routed_scaling_factor",
}
KEYS = FFN_KEYS | {
    name: name for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
}


def from_hf(config: Json) -> Json:
    v3 = config["model_type"] != "deepseek_v2"
    hf.require(config, "scoring_func", "sigmoid" if v3 else "softmax")
    hf.require(config, "moe_layer_freq", 1)
    hf.require(config, "rope_interleave", True)
    if not v3 and config.get("norm_topk_prob"):
        raise UserError("transformers' DeepseekV2 ignores norm_topk_prob. Set it to false.")
    grouped = v3 or config.get("topk_method") == "group_limited_greedy"
    return hf.read(config, KEYS) | {
        "q_lora_rank": config["q_lora_rank"] or 0,
        "score_func": "sigmoid" if v3 else "softmax",
        "route_norm": v3 and bool(config.get("norm_topk_prob", True)),
        "num_expert_groups": config["n_group"] if grouped else 1,
        "num_limited_groups": config["topk_group"] if grouped else 1,
    }


def to_hf(model: ModelConfig) -> Json:
    v3 = model.score_func == "sigmoid"
    needed = ["kv_lora_rank"]
    if model.n_dense_layers < model.n_layers:
        needed += ["num_experts", "num_shared_experts"]
    for name in needed:
        if not getattr(model, name):
            raise UserError(f"transformers' DeepSeek classes cannot express {name} = 0.")
    if not v3:
        hf.require_whole_heads(model, "DeepseekV2")
    version = 3 if v3 else 2
    method = "group_limited_greedy" if model.num_expert_groups > 1 else "greedy"
    return hf.write(model, KEYS, f"DeepseekV{version}ForCausalLM", f"deepseek_v{version}") | {
        "num_key_value_heads": model.n_heads,
        "q_lora_rank": model.q_lora_rank or None,
        "scoring_func": model.score_func,
        "topk_method": "noaux_tc" if v3 else method,
        "norm_topk_prob": v3 and model.route_norm,
        "n_group": model.num_expert_groups,
        "topk_group": model.num_limited_groups,
        "num_nextn_predict_layers": 0,
        "moe_layer_freq": 1,  # SGLang has no default for it.
    }


MOE_RULES = [
    *hf.SEPARATE_EXPERT_RULES,
    *hf.feed_forward_rules("moe.shared_experts", "mlp.shared_experts"),
    hf.in_layer("moe.router.expert_bias", "mlp.gate.e_score_correction_bias"),
]
FAMILY = Family(
    name="deepseek_v3",
    flavors=FLAVORS,
    args=hf.COMMON_ARGS
    | {*KEYS, "q_lora_rank", "mscale", "score_func", "route_norm"}
    | {"num_expert_groups", "num_limited_groups"},
    model_types=("deepseek_v2", "deepseek_v3"),
    from_hf=from_hf,
    to_hf=to_hf,
    rules=[
        *hf.COMMON_RULES,
        *MOE_RULES,
        hf.in_layer("attention.wq_a", "self_attn.q_a_proj"),
        hf.in_layer("attention.q_norm", "self_attn.q_a_layernorm"),
        hf.in_layer("attention.wq_b", "self_attn.q_b_proj"),
        hf.in_layer("attention.wkv_a", "self_attn.kv_a_proj_with_mqa"),
        hf.in_layer("attention.kv_norm", "self_attn.kv_a_layernorm"),
        hf.in_layer("attention.wkv_b", "self_attn.kv_b_proj"),
    ],
    has_balancing_bias=lambda model: model.score_func == "sigmoid",
    also_reads=("kimi_k2",),
)
