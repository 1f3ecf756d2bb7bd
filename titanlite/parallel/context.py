"""Context parallelism: each rank holds a run of every row's tokens.

For attention alone, the ranks trade that for a share of the heads over whole rows (as in
DeepSpeed-Ulysses). Every rank then has the same causal work, and windows, sinks and document masks
need no second implementation.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from titanlite.nn.decoder import Decoder
from titanlite.ops.attention import attention
from titanlite.ops.flash import Mask
from titanlite.ops.kernels import Kernels
from titanlite.parallel.collectives import Group, swap, total

SEQUENCE, HEADS = 1, 2


def apply_context_parallel(model: Decoder, group: Group) -> None:
    by_heads = ByHeads(group)
    for block in model.blocks.values():
        block.attention.place, block.attention.attend = by_heads.place, by_heads.attend


def balance_whole_rows(model: Decoder, group: Group) -> None:
    """The auxiliary loss is per row, so a router needs the load of all of the row's tokens."""
    for router in model.routers.values():
        router.row_load = RowLoad(group)


@dataclass(frozen=True)
class ByHeads:
    group: Group

    def place(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        ranks = self.group.size
        if (copies := ranks // math.gcd(ranks, k.shape[HEADS])) > 1:  # Fewer key heads than ranks.
            k, v = (t[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for t in (k, v))
        k, v = (swap(t, self.group, split=HEADS, join=SEQUENCE) for t in (k, v))
        return k, v

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        mask: Mask,
        scale: float,
        kernels: Kernels,
    ) -> Tensor:
        q = swap(q, self.group, split=HEADS, join=SEQUENCE)
        sinks = None if sinks is None else sinks.chunk(self.group.size)[self.group.rank]
        return swap(
            attention(q, k, v, sinks, mask, scale, kernels), self.group, split=SEQUENCE, join=HEADS
        )


@dataclass(frozen=True)
class RowLoad:
    group: Group

    def __call__(self, counts: Tensor) -> Tensor:
        counts = total(counts, self.group)
        return counts / (counts.mean(-1, keepdim=True) * self.group.size)
