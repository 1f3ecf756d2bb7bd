"""Low-rank adapters on the experts: each weight acts as `w + b @ a`, which is never formed."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.experts import grouped
from titanlite.ops.experts.grouped_matmuls import EVERY, GroupedMatmuls


class Adapters(NamedTuple):
    """Each a is [experts, rank, in] and each b [experts, out, rank]. The rank is a multiple of 8."""

    a13: Tensor
    b13: Tensor
    a2: Tensor
    b2: Tensor


class AdaptedMatmuls:
    """The base's matmuls, quantised or not, plus the adapters' in high precision."""

    def __init__(self, base: GroupedMatmuls, adapters: Adapters) -> None:
        self.base, self.adapters = base, adapters
        self.plain = GroupedMatmuls(base.tiling, base.row_ops)
        self.weight_gradient, self.bias_gradient = base.weight_gradient, base.bias_gradient

    def _to_rank(self, source: Tensor, weight: Tensor, by_token: bool) -> Tensor:
        """Project the sorted rows, or their tokens' rows of `source`, down to the adapter's rank."""
        multiply = self.plain.multiplier(source, weight, by_token)
        return grouped.join(self.plain.tiling.row_blocks, 0, lambda rows: multiply(rows, EVERY))

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Any]:
        low_rank = self._to_rank(x, self.adapters.a13.mT, by_token=True)
        extra = self.plain.multiplier(low_rank, self.adapters.b13.mT, by_token=False)
        return self.base.up(x, w13, b13, extra)

    def down(self, rows: Any, weight: Tensor) -> Tensor:
        """Multiply by `weight`: w2 in forward, and in backward w13, whose rows are twice as wide."""
        a13, b13, a2, b2 = self.adapters
        high = self.base.high(rows)
        first, second = (a2.mT, b2.mT) if high.shape[1] == a2.shape[2] else (b13, a13)
        out = self.base.down(rows, weight)
        return out.add_(self.plain.down(self._to_rank(high, first, by_token=False), second))

    def back(
        self, grad: Tensor, w2: Tensor, pre: Tensor, b13: Tensor | None
    ) -> tuple[Any, Tensor, Any]:
        low_rank = self._to_rank(grad, self.adapters.b2, by_token=True)
        extra = self.plain.multiplier(low_rank, self.adapters.a2, by_token=False)
        return self.base.back(grad, w2, pre, b13, extra)

    def adapter_gradients(self, x: Tensor, grad: Tensor, grad_pre: Any, weighted: Any) -> Adapters:
        a13, b13, a2, b2 = self.adapters
        grad_pre, weighted = self.base.high(grad_pre), self.base.high(weighted)
        ends, weight_gradient = self.plain.tiling.order.ends, self.plain.weight_gradient

        def by_expert(left: Tensor, right: Tensor) -> Tensor:
            return F.grouped_mm(left.T, right, offs=ends)

        grad_a13 = weight_gradient(
            x, self._to_rank(grad_pre, b13, by_token=False), token_side_first=False
        )
        grad_b13 = by_expert(grad_pre, self._to_rank(x, a13.mT, by_token=True))
        grad_a2 = by_expert(self._to_rank(grad, b2, by_token=True), weighted)
        grad_b2 = weight_gradient(
            grad, self._to_rank(weighted, a2.mT, by_token=False), token_side_first=True
        )
        return Adapters(grad_a13, grad_b13, grad_a2, grad_b2)
