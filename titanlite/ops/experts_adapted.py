"""Low-rank adapters on the experts: each weight acts as `w + b @ a`, which is never formed."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from titanlite.ops import grouped
from titanlite.ops.experts_torch import EVERY, TorchMatmuls


class Adapters(NamedTuple):
    """[experts, rank, in] and [experts, out, rank] for each weight. The rank is a multiple of 8."""

    a13: Tensor
    b13: Tensor
    a2: Tensor
    b2: Tensor


class AdaptedMatmuls:
    """The base's matmuls, quantised or not, plus the adapters' in high precision."""

    def __init__(self, base: TorchMatmuls, adapters: Adapters) -> None:
        self.base, self.plain, self.adapters = base, TorchMatmuls(base.work), adapters
        self.weight_gradient, self.bias_gradient = base.weight_gradient, base.bias_gradient

    def _narrow(self, source: Tensor, weight: Tensor, by_token: bool) -> Tensor:
        multiply = self.plain.multiplier(source, weight, by_token)
        return grouped.join(self.plain.work.row_blocks, 0, lambda rows: multiply(rows, EVERY))

    def up(self, x: Tensor, w13: Tensor, b13: Tensor | None) -> tuple[Tensor, Tensor]:
        narrow = self._narrow(x, self.adapters.a13.mT, by_token=True)
        return self.base.up(
            x, w13, b13, self.plain.multiplier(narrow, self.adapters.b13.mT, by_token=False)
        )

    def down(self, rows: Tensor, weight: Tensor) -> Tensor:
        """This is w2 in forward, and w13, which is twice as wide, in backward."""
        a13, b13, a2, b2 = self.adapters
        first, second = (a2.mT, b2.mT) if rows.shape[1] == a2.shape[2] else (b13, a13)
        return self.base.down(rows, weight).add_(
            self.plain.down(self._narrow(rows, first, False), second)
        )

    def back(self, grad: Tensor, w2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        narrow = self._narrow(grad, self.adapters.b2, by_token=True)
        return self.base.back(
            grad, w2, pre, self.plain.multiplier(narrow, self.adapters.a2, by_token=False)
        )

    def adapter_gradients(
        self, x: Tensor, grad: Tensor, grad_pre: Tensor, weighted: Tensor
    ) -> Adapters:
        (a13, b13, a2, b2), ends = self.adapters, self.plain.work.order.ends

        def by_expert(left: Tensor, right: Tensor) -> Tensor:
            return F.grouped_mm(left.T, right, offs=ends)

        return Adapters(
            self.plain.weight_gradient(
                x, self._narrow(grad_pre, b13, False), token_side_first=False
            ),
            by_expert(grad_pre, self._narrow(x, a13.mT, True)),
            by_expert(self._narrow(grad, b2, True), weighted),
            self.plain.weight_gradient(
                grad, self._narrow(weighted, a2.mT, False), token_side_first=True
            ),
        )
