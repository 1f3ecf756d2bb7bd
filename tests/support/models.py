"""Tiny shapes for parity with transformers, and weights that hide no mistake."""

import contextlib

import torch
import torch.distributed as dist

from titanlite.config.schema import Config, Model
from titanlite.models import resolve
from titanlite.nn.decoder import Decoder

_COMMON = {"vocab_size": 50, "dim": 32, "rope_theta": 100.0, "original_seq_len": 16}
_DEEPSEEK = {
    "hidden_dim": 40, "moe_inter_dim": 16, "num_experts": 12, "top_k": 3, "route_scale": 2.5,
    "kv_lora_rank": 16, "q_lora_rank": 24, "qk_nope_head_dim": 8, "v_head_dim": 12,
}  # fmt: skip
_V2 = _DEEPSEEK | {"score_func": "softmax", "route_norm": False, "num_shared_experts": 2}
_UNGROUPED = {"num_expert_groups": 1, "num_limited_groups": 1}
_GPT_OSS = {"head_dim": 16, "num_experts": 12, "sliding_window": 5, "swiglu_limit": 1.0}

# Rows of more than 16 tokens pass the original length and the window.
PARITY = {
    "llama": ("llama3", {"hidden_dim": 40, "head_dim": 16}),
    "llama_tied": ("llama3", {"hidden_dim": 32, "tie_embeddings": True, "attention_bias": True}),
    "llama_unscaled": ("llama3", {"n_kv_heads": 4, "rope_scaling": "none", "original_seq_len": 8192}),
    "deepseek_v2": ("deepseek_v3", _V2 | _UNGROUPED | {"q_lora_rank": 0, "mscale": 0.7}),
    "deepseek_v2_groups": ("deepseek_v3", _V2 | {"mscale": 0.0}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"attention_bias": True}),
    "deepseek_v3_plain": ("deepseek_v3", _DEEPSEEK | _UNGROUPED | {"q_lora_rank": 0}),
    "gpt_oss": ("gpt_oss", _GPT_OSS | {"moe_inter_dim": 24}),
    "gpt_oss_square": ("gpt_oss", _GPT_OSS | {"moe_inter_dim": 32, "yarn_truncate": True}),
}  # fmt: skip


def model_of(**section):
    """Return the family and the config of the model that these [model] keys describe."""
    return resolve(Config(model=Model(**section)))


def parity_config(case, **changes):
    """Return the family and the config of one of PARITY."""
    name, args = PARITY[case]
    return model_of(name=name, flavor="tiny", args=_COMMON | args | changes)


@torch.no_grad()
def randomize(model, seed):
    """Leave no norm at 1 and no bias at 0. A balancing bias is set only under sigmoid scores."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        if name.endswith("expert_bias"):
            values *= 0.2 * (model.config.score_func == "sigmoid")
        elif name.endswith("norm.weight"):
            values = 1 + 0.2 * values
        else:
            values *= tensor.shape[-1] ** -0.5
        tensor.copy_(values)
    return model


def random_model(case, **changes):
    return randomize(Decoder(parity_config(case, **changes)[1]), seed=0)


def random_tokens(batch, seq, seed=0):
    return torch.randint(50, (batch, seq), generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def one_rank():
    """A process group of this process alone, for tests that look inside a state."""
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
