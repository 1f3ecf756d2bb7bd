"""Small transformers models with nothing left at its initial value, and checks against them."""

import torch
import transformers
from torch.testing import assert_close

from tests.support.runs import command
from titanlite import load_model
from titanlite.tools.generate import PREFILL_TOKENS, Generator, Sampling

transformers.logging.disable_progress_bar()

TOKENS = torch.randint(256, (2, PREFILL_TOKENS + 9), generator=torch.Generator().manual_seed(0))

_COMMON = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_OWN = {
    "llama": {},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 24},
    "gpt_oss": {
        "head_dim": 16,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "sliding_window": 5,
    },
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {
        "head_dim": 16,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
    },
}
MODEL_TYPES = list(_OWN)
_ODD = {"hidden_size": 48, "num_attention_heads": 6, "num_experts_per_tok": 3, "pad_token_id": None}
_HYBRID = _ODD | {
    # At a row's start, the norm after the delta rule divides by nearly 0. With the usual 1e-6,
    # transformers' own fp32 gradients are up to 3e-5 from its fp64 ones.
    "rms_norm_eps": 1e-4,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
}
_SHARED = {"num_experts": 11, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 20}
_OWN |= {
    "mixtral": _ODD | {"num_local_experts": 5, "head_dim": 10},
    "olmoe": _ODD | {"num_experts": 11},
    "glm4_moe": _DEEPSEEK
    | _ODD
    | {"num_key_value_heads": 2, "head_dim": 12, "attention_bias": True},
    "glm4_moe_lite": _DEEPSEEK
    | _ODD
    | {"num_key_value_heads": 6, "q_lora_rank": 20, "v_head_dim": 12},
    "qwen3_next": _HYBRID | _SHARED,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED,
}
FAMILY_OF = {
    "llama": "llama3",
    "deepseek_v2": "deepseek_v3",
    "qwen3_moe": "qwen3",
    "qwen3_5_text": "qwen3_5",
}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


def random_model(model_type, **changes):
    fields = _COMMON | _OWN[model_type] | changes
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, **PLAIN).eval()
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
        if "linear_key_head_dim" in fields and "norm" in name and "linear_attn" not in name:
            tensor -= 1  # The hybrids' norms scale by 1 + weight.
        if name.endswith("A_log"):  # Some heads then remember past the end of a chunk.
            tensor -= torch.linspace(0, 5, len(tensor))
    return model


def from_folder(folder):
    """Load in transformers, which must find every tensor that it needs and no other."""
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, **PLAIN
    )
    assert not any(found.values()), found
    return model


def exported(model, out, *more):
    said = command("export", model, out, *more)
    assert said.status == 0, said.err
    return out


@torch.no_grad()
def assert_same_logits(ours, theirs):
    assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


def assert_same_model(folder, theirs, new=10):
    """Equal logits, and equal greedy tokens after a prompt longer than one prefill chunk."""
    ours, prompt = load_model(folder), TOKENS[0].tolist()
    assert_same_logits(ours, theirs)
    expected = theirs.generate(TOKENS[:1], max_new_tokens=new, do_sample=False, eos_token_id=None)
    greedy = Generator(ours, len(prompt) + new).tokens(prompt, new, Sampling(0), 272)
    assert list(greedy) == expected[0, len(prompt) :].tolist()
