"""Multi-token prediction, as in DeepSeek-V3 (arXiv:2412.19437, section 2.2).

The layer at depth k is given token i + k and what the depth before made of position i. It predicts
token i + k + 1, through the model's own embedding and head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.nn.block import Block, build_norm
from titanlite.nn.block_config import BlockConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.init import BASE_STD
from titanlite.nn.layers import Linear
from titanlite.ops.loss import IGNORE


class MtpBlock(Block):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        self.enorm = build_norm(config.norm)
        self.hnorm = build_norm(config.norm)
        self.eh_proj = Linear(2 * config.norm.dim, config.norm.dim, BASE_STD)
        self.head_norm = build_norm(config.norm)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """`x` has the embedding beside the hidden state, which has been through its last norm."""
        embedding, hidden = x.chunk(2, -1)
        x = self.eh_proj(torch.cat([self.enorm(embedding), self.hnorm(hidden)], -1))
        return self.head_norm(super().forward(x, context))


def shifted(
    tokens: Tensor, labels: Tensor, positions: Tensor | None, depth: int
) -> tuple[Tensor, Tensor]:
    """Return a depth's tokens and labels, for whole rows. `positions` restart in each document."""

    def ahead(rows: Tensor, fill: int) -> Tensor:
        return F.pad(rows, (0, depth), value=fill)[:, depth:]

    labels = ahead(labels, IGNORE)
    if positions is not None:
        labels = labels.masked_fill(ahead(positions, 0) != positions + depth, IGNORE)
    return ahead(tokens, 0), labels
