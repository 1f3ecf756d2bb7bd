"""The shapes that the suite measures on each device, and the seeded inputs that all stacks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from titanlite.config.schema import Config, Model
from titanlite.models import resolve
from titanlite.nn.config import ModelConfig
from titanlite.nn.cost import cost

FAMILIES = ("llama3", "deepseek_v3", "gpt_oss")
MODES = ("eager", "compiled")
LR = 1e-4


def on_dry_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_name().endswith("(dry)")


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    tiny: bool
    rounds: int
    autotune: bool = False
    """Whether torchtitan searches for its best flex attention kernels, as it does by default."""

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Selection(NamedTuple):
    """The families, modes and stacks that the user asked for."""

    families: Sequence[str]
    modes: Sequence[str]
    stacks: Sequence[str]


@dataclass(frozen=True)
class WholeModel:
    """A whole model and its batch."""

    family: str
    flavor: str
    args: dict[str, Any]
    batch: int
    seq_len: int
    flags: tuple[str, ...] = ()
    """These settings apply to titanlite alone."""

    @property
    def shape(self) -> ModelConfig:
        section = Model(name=self.family, flavor=self.flavor, args=self.args)
        return resolve(Config(model=section))[1]

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_len

    @property
    def flops(self) -> int:
        return cost(self.shape, self.seq_len).flops_per_token * self.tokens

    def rows(self, step: int, vocab_size: int) -> np.ndarray:
        return np.random.default_rng(step).integers(0, vocab_size, (self.batch, self.seq_len + 1))


class Routed(NamedTuple):
    x: Tensor
    ids: Tensor
    scores: Tensor
    grad: Tensor


@dataclass(frozen=True)
class Layer:
    """The routed experts of one layer. Routing is given, so every stack has the same loads."""

    tokens: int
    dim: int
    hidden: int
    top_k: int
    experts: int
    skewed: bool = False

    @property
    def flops(self) -> int:
        return 18 * self.tokens * self.top_k * self.dim * self.hidden

    def inputs(self, setup: Setup) -> Routed:
        generator = torch.Generator().manual_seed(0)
        if self.skewed:  # Expert i is drawn in proportion to 1 / i, which is Zipf's law.
            odds = (1 / torch.arange(1, self.experts + 1)).expand(self.tokens, -1)
            ids = torch.multinomial(odds, self.top_k, generator=generator)
        else:
            ids = torch.arange(self.tokens * self.top_k).view(self.tokens, -1) % self.experts
            ids = ids[torch.randperm(self.tokens, generator=generator)]
        scores = torch.randn(ids.shape, generator=generator).softmax(-1).to(setup.device)
        x, grad = (
            torch.randn(self.tokens, self.dim, generator=generator).to(setup.device, setup.dtype)
            for _ in range(2)
        )
        return Routed(x.requires_grad_(), ids.to(setup.device), scores.requires_grad_(), grad)


_COMMON = {"dim": 512, "n_layers": 4, "n_heads": 8, "vocab_size": 32768}
_EXPERTS = {"num_experts": 32, "top_k": 4, "moe_inter_dim": 256}
_CPU: dict[str, dict[str, Any]] = {
    "llama3": _COMMON | {"n_kv_heads": 2, "hidden_dim": 1536},
    "deepseek_v3": _COMMON | _EXPERTS | {
        "hidden_dim": 1536, "q_lora_rank": 0, "kv_lora_rank": 128, "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32, "v_head_dim": 64, "num_expert_groups": 1, "num_limited_groups": 1,
    },
    "gpt_oss": _COMMON | _EXPERTS | {"n_kv_heads": 2, "head_dim": 64, "sliding_window": 128},
}  # fmt: skip
# These are cut in depth, so that a stack's fp32 weights, gradients and moments fit well in 80 GB.
_GPU: dict[str, tuple[str, dict[str, Any], int, int]] = {
    "llama3": ("8B", {"n_layers": 4}, 1, 8192),
    "deepseek_v3": (
        "16B",
        # torchtitan's 16B scores by sigmoid, and transformers' V3 class needs that too.
        {"n_layers": 4, "mask_documents": False, "score_func": "sigmoid", "route_norm": True},
        2,
        4096,
    ),
    "gpt_oss": ("20b", {"n_layers": 2}, 1, 8192),
}


def whole_model(family: str, setup: Setup) -> WholeModel:
    if setup.tiny:
        return WholeModel(family, "tiny", {}, 2, 64)
    if setup.device.type == "cuda":
        return WholeModel(family, *_GPU[family])
    return WholeModel(family, "tiny", _CPU[family], 4, 512)


def layer(setup: Setup, skewed: bool = False) -> Layer:
    if setup.tiny:
        return Layer(128, 64, 16, 2, 8, skewed)
    if setup.device.type == "cuda":
        return Layer(32768, 4096, 1024, 8, 128, skewed)
    return Layer(2048, 512, 256, 4, 32, skewed)
