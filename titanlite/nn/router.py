"""The router: which experts a token uses, with what weights, and how that stays balanced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from titanlite.nn.context import Context, RouterStats
from titanlite.nn.init import ZEROS, depth_std
from titanlite.nn.layers import Linear
from titanlite.nn.shape import Shape
from titanlite.ops.matmul import linear_fp32
from titanlite.ops.routing import choose_experts, with_penalty


@dataclass(frozen=True)
class Balancing:
    bias_update_rate: float = 0.0
    aux_loss_coeff: float = 0.0
    z_loss_coeff: float = 0.0
    forced: bool = False


class Routing(NamedTuple):
    experts: Tensor
    weights: Tensor


def route(scores: Tensor, bias: Tensor, shape: Shape, forced: bool = False) -> Routing:
    """Route fp32 `scores` [..., experts]. The bias picks experts but does not weight them."""
    if forced:
        turns = torch.arange(scores[..., 0].numel() * shape.top_k, device=scores.device)
        experts = (turns % shape.num_experts).view(*scores.shape[:-1], shape.top_k)
    else:
        groups = shape.num_expert_groups, shape.num_limited_groups, shape.group_top
        experts = choose_experts(scores.detach() + bias, shape.top_k, *groups)
    # A token's experts are distinct, so the scatter in this gather's backward adds nothing twice.
    weights = scores.gather(-1, experts)
    if shape.route_norm:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Routing(experts, weights * shape.route_scale)


def relative_load(counts: Tensor) -> Tensor:
    return counts / counts.mean(-1, keepdim=True)


class Router(nn.Module):
    expert_bias: Tensor

    def __init__(self, shape: Shape, layer: int, balancing: Balancing) -> None:
        super().__init__()
        self.shape, self.balancing = shape, balancing
        self.gate = Linear(shape.dim, shape.num_experts, depth_std(layer), shape.moe_bias)
        self.register_buffer("expert_bias", torch.empty(shape.num_experts, dtype=torch.float32))
        self.inits = {"expert_bias": ZEROS}
        self.row_load: Callable[[Tensor], Tensor] = relative_load

    def forward(self, x: Tensor, context: Context) -> tuple[Routing, RouterStats]:
        shape, balancing = self.shape, self.balancing
        logits = linear_fp32(x.flatten(0, 1), self.gate.weight).unflatten(0, x.shape[:2])
        if self.gate.bias is not None:
            logits = logits + self.gate.bias
        scores = logits.softmax(-1) if shape.score_func == "softmax" else logits.sigmoid()
        experts, weights = route(scores, self.expert_bias, shape, balancing.forced)

        counts = torch.zeros_like(scores).scatter_(-1, experts, 1.0).sum(1)  # [batch, experts]
        probs = (
            scores
            if shape.score_func == "softmax"
            else scores / (scores.sum(-1, keepdim=True) + 1e-20)
        )
        aux_loss = z_loss = scores.new_zeros(())
        if balancing.aux_loss_coeff:
            # Per sequence, so that it does not depend on how the batch is split. Even load gives 1.
            load = self.row_load(counts)
            aux_loss = (load * probs.mean(1)).sum() * context.row_weight
        if balancing.z_loss_coeff:
            z_loss = logits.logsumexp(-1).square().sum() * context.token_weight
        if balancing.aux_loss_coeff or balancing.z_loss_coeff:
            penalty = balancing.aux_loss_coeff * aux_loss + balancing.z_loss_coeff * z_loss
            weights = with_penalty(weights, penalty)
        entropy = -(probs.detach() * probs.detach().clamp(min=1e-30).log()).sum()
        stats = RouterStats(
            counts.sum(0), entropy, aux_loss.detach(), z_loss.detach(), scores.new_zeros(())
        )
        return Routing(experts.flatten(0, 1), weights.flatten(0, 1)), stats

    def rebalance(self, counts: Tensor) -> None:
        """Move the bias one step toward the experts that the whole step used least."""
        if self.balancing.bias_update_rate:
            change = (counts.mean() - counts).sign().float() * self.balancing.bias_update_rate
            self.expert_bias += change - change.mean()
