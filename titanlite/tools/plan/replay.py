"""Makes a trace quick: each kind of block runs once, and all others only repeat what it used."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from titanlite.nn.context import Context, Rotation
from titanlite.nn.decoder import Block
from titanlite.tools.plan.meter import Meter, Usage


@dataclass(frozen=True)
class Record:
    kept: int
    """Bytes held for backward, besides the input."""
    keeps_input: bool
    forward_peak: int
    backward_peak: int
    work: collections.Counter[Any]


class Replayer:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.records: dict[Any, Record] = {}

    def wrap(self, run: Callable[..., Any], recomputed: bool) -> Callable[..., Any]:
        def replay(
            block: Block, x: Tensor, rotation: Rotation, context: Context
        ) -> tuple[Tensor, None]:
            weights = [weight for weight in block.parameters() if weight.requires_grad]
            precisions = tuple(getattr(module, "precision", None) for module in block.modules())
            kind = (
                block.sparse,
                block.attention.window,
                recomputed,
                x.requires_grad,
                len(weights),
                precisions,
            )
            if kind not in self.records:
                self.records[kind] = self._record(
                    lambda x: run(block, x, rotation, context)[0], x, weights
                )
            return _Replay.apply(self.meter, self.records[kind], x, *weights), None

        return replay

    def _record(self, run: Callable[[Tensor], Tensor], like: Tensor, weights: list[Any]) -> Record:
        meter = self.meter
        outer, meter.usage = meter.usage, Usage()
        empty = meter.in_use()
        seed = like.new_empty(()).requires_grad_(like.requires_grad)
        x = seed.expand(like.shape).contiguous()
        out = run(x)
        forward_peak, with_input = meter.usage.peak - empty - like.nbytes, meter.in_use()
        del x
        keeps_input = meter.in_use() == with_input
        root = _Root.apply(out)
        del out
        before, meter.usage.peak = meter.in_use(), 0
        torch.autograd.grad(root, [seed] * like.requires_grad + weights)
        backward_peak = meter.usage.peak - before - like.nbytes
        record = Record(
            max(0, before - empty - like.nbytes * keeps_input),
            keeps_input,
            forward_peak,
            backward_peak,
            meter.usage.work,
        )
        meter.usage = outer
        return record


class _Root(torch.autograd.Function):
    """Stands for the next block: it holds nothing, and makes the output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.new_empty(ctx.shape)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meter: Meter, record: Record, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.meter, ctx.record, ctx.weights = meter, record, weights
        meter.usage.work.update(record.work)
        with meter.allocating("activations"):
            kept, out = x.new_empty(record.kept, dtype=torch.uint8), x.new_empty(x.shape)
        meter.touch(max(0, record.forward_peak - record.kept - x.nbytes))
        ctx.save_for_backward(kept, x if record.keeps_input else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        meter, record = ctx.meter, ctx.record
        meter.touch(max(0, record.backward_peak))
        # The real block frees what it kept as it goes, so its gradients never sit on top of it all.
        meter.release(ctx.saved_tensors[0])
        with meter.allocating("gradients"):
            grads = [torch.empty_like(weight) for weight in ctx.weights]
        with meter.allocating("activations"):
            return None, None, torch.empty_like(grad) if ctx.needs_input_grad[2] else None, *grads
