"""A step's statistics with the same bits on any layout, for `debug.layout_invariant`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from titanlite.metrics.device_stats import StatsCollector
from titanlite.nn.context import ForwardContext, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.ops.exact_sums import NOT_FINITE, SQUARE_PLACES, TOO_LARGE, from_digits, to_digits
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.parallel.mesh import World
from titanlite.transforms.wrap import wrap


def keep_language_losses(model: Decoder) -> None:
    if model.output is not None:
        wrap(model.output, _keeping_loss)


def _keeping_loss(
    forward: Callable[..., Tensor], x: Tensor, labels: Any, context: ForwardContext, *rest: Any
) -> Tensor:
    loss = forward(x, labels, context, *rest)
    context.outputs.language_loss = loss.detach()
    return loss


class ExactStatsCollector(StatsCollector):
    """Whatever is not a count travels as digits, in one more dimension."""

    def __init__(self, model: Decoder, names: list[str], world: World, sums: GradientSums) -> None:
        super().__init__(model, names, world, checksums=True)
        self.sums = sums

    def on_host(self, parts: dict[str, np.ndarray]) -> dict[str, Any]:
        squares, faults = np.split(parts["squares"], [len(SQUARE_PLACES)], axis=1)
        squares = from_digits(squares, SQUARE_PLACES)
        too_large, not_finite = faults[:, TOO_LARGE] > 0, faults[:, NOT_FINITE] > 0
        squares[too_large], squares[not_finite] = np.inf, np.nan
        numbers = {name: from_digits(parts[name]) for name in ("losses", "router_entropy", "named")}
        out_of_range = [self.names[row] for row in np.flatnonzero(too_large & ~not_finite)]
        return parts | numbers | {"squares": squares, "out_of_range": out_of_range}

    def _losses(self, loss: Tensor, outputs: Sequence[Outputs]) -> Tensor:
        """Return a share for each of the step's microbatches, since the ranks' would vary."""
        zero = loss.new_zeros((), dtype=torch.float32)
        mine = [zero if each.language_loss is None else each.language_loss for each in outputs]
        digits = to_digits(torch.stack(mine))
        losses = digits.new_zeros(self.world.layout.data, *digits.shape)
        losses[self.world.data_rank] = digits
        return losses.flatten(0, 1)

    def _squares(self, gradients: dict[str, Tensor], zero: Tensor) -> Tensor:
        return torch.cat([self.sums.squares.double(), self.sums.faults.double()], 1)

    def _layer_sums(self, outputs: Sequence[Outputs], like: Tensor) -> dict[str, Tensor]:
        zero = like.new_zeros((), dtype=torch.float32)

        def summed(groups: Sequence[Sequence[str]]) -> Tensor:
            """Return a row for each group of keys."""
            keys = [key for group in groups for key in group]
            values = [each.stats.get(key, zero).reshape(()) for key in keys for each in outputs]
            digits = to_digits(torch.stack([*values, zero]))
            *of_groups, _ = digits.split([*(len(group) * len(outputs) for group in groups), 1])
            return torch.stack([each.sum(0) for each in of_groups]) if groups else digits[:0]

        return super()._layer_sums(outputs, like) | {
            "router_entropy": summed([[f"{layer}/router_entropy"] for layer in self.moe_layers]),
            "named": summed(list(self._keys_by_name(outputs).values())),
        }
