"""The weights of a layer's routed experts."""

from typing import ClassVar

from torch import Tensor, nn

from titanlite.nn.block_config import MoEConfig
from titanlite.nn.init import ZEROS, Init
from titanlite.nn.layers import parameter
from titanlite.nn.roles import Role
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.adapted import Adapters
from titanlite.ops.experts.routed import ExpertWeights, routed_experts
from titanlite.ops.quant.formats import HIGH


class Experts(nn.Module):
    """All routed experts of a layer. Each is a SwiGLU feed-forward."""

    role = Role.EXPERT
    stacked_matrices: ClassVar[dict[str, int]] = {"w13": 2, "w13_lora_b": 2}
    """Gate and up are stored as one, and are two matrices to Muon."""

    def __init__(self, config: MoEConfig) -> None:
        super().__init__()
        count, dim, hidden = config.router.num_experts, config.dim, config.hidden_dim
        self.limit = config.swiglu_limit
        self.w13 = parameter(count, 2 * hidden, dim)
        self.w2 = parameter(count, dim, hidden)
        self.b13 = parameter(count, 2 * hidden) if config.bias else None
        self.b2 = parameter(count, dim) if config.bias else None
        self.inits = {
            "w13": Init((config.input_std, config.output_std), per_expert=True),
            "w2": Init(config.output_std, per_expert=True),
            "b13": ZEROS,
            "b2": ZEROS,
        }
        self.precision = HIGH

    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.w13, self.w2, self.b13, self.b2)

    def adapters(self) -> Adapters | None:
        """LoRA gives it some."""
        return None

    def forward(
        self, x: Tensor, ids: Tensor, scores: Tensor, capacity: int | None, kernels: Kernels
    ) -> Tensor:
        """With a `capacity` for the token-expert pairs, the id after the last marks an absent one."""
        return routed_experts(
            x,
            ids,
            scores,
            self.weights(),
            kernels=kernels,
            limit=self.limit,
            capacity=capacity,
            precision=self.precision,
            adapters=self.adapters(),
        )
