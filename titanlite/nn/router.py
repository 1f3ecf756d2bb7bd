"""The router: which experts a token uses, with what weights, and how that stays balanced."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from titanlite.nn.block_config import RouterConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.init import ZEROS
from titanlite.nn.layers import Linear
from titanlite.nn.roles import Role
from titanlite.nn.sharding import PER_TOKEN
from titanlite.ops.experts.routing import choose_experts
from titanlite.ops.matmul import linear_fp32


@dataclass(frozen=True)
class Balancing:
    bias_update_rate: float = 0.0
    aux_loss_coeff: float = 0.0
    z_loss_coeff: float = 0.0
    forced: bool = False
    """Tokens are dealt to the experts in turn, whatever their scores."""


class Routing(NamedTuple):
    """Both are [batch, seq, top_k]. A token's experts are distinct, and the weights are fp32."""

    experts: Tensor
    weights: Tensor


class Gate(Linear):
    """A linear layer whose result is fp32, whatever the dtype of its weights."""

    def forward(self, x: Tensor) -> Tensor:
        logits = linear_fp32(x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])
        return logits if self.bias is None else logits + self.bias


class Router(nn.Module):
    """Top-k routing. Another router overrides `score`, `choose` or `weigh`."""

    role = Role.ROUTER
    sharding = PER_TOKEN
    expert_bias: Tensor
    last_load: Tensor | None = None
    """To balance the global batch: the relative load of the step before."""
    backend = ""
    """The experts' backend, whose kernels also choose them."""

    def __init__(self, config: RouterConfig) -> None:
        super().__init__()
        self.config, self.balancing = config, Balancing()
        self.gate = Gate(config.dim, config.num_experts, config.std, config.bias)
        self.register_buffer("expert_bias", torch.empty(config.num_experts, dtype=torch.float32))
        self.inits = {"expert_bias": ZEROS}

    def forward(self, x: Tensor, context: ForwardContext) -> Routing:
        logits = self.gate(x)
        scores = self.score(logits)
        experts = self._in_turn(scores) if self.balancing.forced else self.choose(scores.detach())
        weights = self.weigh(scores, experts)
        self.balance(logits, scores, experts, context)
        return Routing(experts, weights)

    def score(self, logits: Tensor) -> Tensor:
        """Turn [batch, seq, experts] into scores, none of them negative."""
        return logits.softmax(-1) if self.config.score_func == "softmax" else logits.sigmoid()

    def choose(self, scores: Tensor) -> Tensor:
        """Pick each token's experts. The balancing bias counts here, and not in their weights."""
        config = self.config
        groups = config.num_groups, config.groups_kept, config.group_top
        return choose_experts(scores + self.expert_bias, config.top_k, *groups, self.backend)

    def weigh(self, scores: Tensor, experts: Tensor) -> Tensor:
        # A token's experts are distinct, so the scatter in this gather's backward adds nothing twice.
        weights = scores.gather(-1, experts)
        if self.config.route_norm:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.config.route_scale

    def balance(
        self, logits: Tensor, scores: Tensor, experts: Tensor, context: ForwardContext
    ) -> None:
        """Add the balancing losses, and report each expert's load."""
        counts = torch.zeros_like(scores).scatter_(-1, experts, 1.0).sum(1)  # [batch, experts]
        probs = self.probabilities(scores)
        if coeff := self.balancing.aux_loss_coeff:
            # Neither form depends on how the batch is split. Even load gives 1.
            if self.last_load is None:
                share = (self.relative_load(counts) * probs.mean(1)).sum() * context.row_weight
            else:
                share = (self.last_load * probs.sum((0, 1))).sum() * context.token_weight
            context.outputs.add_loss("aux_loss", share, coeff)
        if coeff := self.balancing.z_loss_coeff:
            total = logits.logsumexp(-1).square().sum()
            context.outputs.add_loss("z_loss", total * context.token_weight, coeff)
        probs = probs.detach()
        context.outputs.add_stat("router_entropy", -(probs * probs.clamp(min=1e-30).log()).sum())
        context.outputs.add_stat("expert_load", counts.sum(0))

    def probabilities(self, scores: Tensor) -> Tensor:
        if self.config.score_func == "softmax" and self.config.kind == "top_k":
            return scores  # They already sum to 1.
        return scores / (scores.sum(-1, keepdim=True) + 1e-20)

    def relative_load(self, counts: Tensor) -> Tensor:
        return counts / counts.mean(-1, keepdim=True)

    def rebalance(self, counts: Tensor) -> None:
        """Move the bias one step toward the experts that the whole step used least."""
        if self.balancing.bias_update_rate:
            change = (counts.mean() - counts).sign().float() * self.balancing.bias_update_rate
            self.expert_bias += change - change.mean()

    def _in_turn(self, scores: Tensor) -> Tensor:
        shape = *scores.shape[:-1], self.config.top_k
        turns = torch.arange(scores[..., 0].numel() * self.config.top_k, device=scores.device)
        return (turns % self.config.num_experts).view(shape)
