"""What a trace needs under `debug.layout_invariant`, where backward hands on each term at once.

A block that only repeats another must still give `GradientSums` its terms, at the moments at which
the real one would. The totals, the terms in flight and their traffic then come from the real code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from titanlite.parallel.collectives import ops
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.plan.meter import Meter


class Term(NamedTuple):
    name: str
    """The weight's name within its block."""
    shape: torch.Size
    dtype: torch.dtype
    peak: int
    """The most that was in use since the term before. Both sizes count from backward's start."""
    level: int
    """What is in use besides this term."""


def record_terms(
    meter: Meter, sums: GradientSums, prefix: str, backward: Callable[[], Any], start: int
) -> list[Term]:
    """Run a block's backward, and note its terms in place of adding them up."""
    terms = []

    def note(name: str, term: Tensor) -> None:
        peak, meter.usage.peak = meter.usage.peak, 0
        level = meter.in_use() - term.nbytes - start
        terms.append(Term(name.removeprefix(prefix), term.shape, term.dtype, peak - start, level))

    with mock.patch.object(sums, "take", note):
        backward()
    return terms


def repeat_terms(
    meter: Meter, sums: GradientSums, prefix: str, terms: Sequence[Term], kept: Tensor
) -> int:
    """`kept` stands for all that the block holds. Return the level after the last term."""
    level = 0
    for term in terms:
        meter.touch(max(0, term.peak - level))
        level = max(term.level, -kept.nbytes)
        meter.count_as(kept, kept.nbytes + level)
        with meter.allocating("gradients"):
            sums.take(prefix + term.name, kept.new_empty(term.shape, dtype=term.dtype))
    return level


class InFlightMeter(Meter):
    """An all-to-all holds its input until it is awaited, and the wait makes no new tensor."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.inputs: dict[int, Tensor] = {}

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is ops.wait_tensor.default:
            self.inputs.pop(id(args[0].untyped_storage()), None)
            return args[0]
        out = super()._run(func, args, kwargs)
        if func is ops.all_to_all_single.default:
            self.inputs[id(out.untyped_storage())] = args[0]
        return out

    def _free(self, key: int) -> None:
        super()._free(key)
        self.inputs.pop(key, None)  # A recomputation may stop before the wait.
