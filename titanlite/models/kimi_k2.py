"""Kimi-K2 and Moonlight: DeepSeek-V3 with no groups of experts. They export as its class."""

import dataclasses
from typing import Any

from titanlite.models import deepseek_v3
from titanlite.nn.config import ModelConfig


def _kimi(**sizes: Any) -> ModelConfig:
    common = {"vocab_size": 163840, "kv_lora_rank": 512, "rope_theta": 50000.0}
    experts = {"n_dense_layers": 1, "score_func": "sigmoid", "route_norm": True}
    return ModelConfig.model_validate(common | experts | sizes)


FLAVORS = {
    "tiny": _kimi(
        vocab_size=272, dim=128, n_layers=3, n_heads=4, hidden_dim=256,
        kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16,
        num_experts=8, top_k=2, moe_inter_dim=64, num_shared_experts=2, route_scale=2.446,
    ),
    "Moonlight-16B-A3B": _kimi(
        dim=2048, n_layers=27, n_heads=16, hidden_dim=11264,
        num_experts=64, top_k=6, moe_inter_dim=1408, num_shared_experts=2, route_scale=2.446,
    ),
    "1T-A32B": _kimi(
        dim=7168, n_layers=61, n_heads=64, hidden_dim=18432, q_lora_rank=1536, norm_eps=1e-6,
        rope_scaling="yarn", rope_factor=32.0, beta_fast=1.0, mscale=1.0,
        num_experts=384, top_k=8, moe_inter_dim=2048, num_shared_experts=1, route_scale=2.827,
    ),
}  # fmt: skip

FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY,
    name="kimi_k2",
    flavors=FLAVORS,
    model_types=("kimi_k2",),
    also_reads=("deepseek_v3",),  # That is Moonlight's.
)
