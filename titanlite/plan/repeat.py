"""Makes a trace quick: each kind of block runs once, and all others only repeat what it used."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from titanlite.nn.block import Block
from titanlite.nn.context import ForwardContext, Outputs
from titanlite.ops.side_losses import with_losses
from titanlite.parallel.expert_parallel import AllToAllDispatcher
from titanlite.parallel.experts.operators import held_by
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.plan.meter import Meter, Usage
from titanlite.plan.terms import Term, record_terms, repeat_terms
from titanlite.train.model_setup import RankModel
from titanlite.transforms.recompute import is_recomputed
from titanlite.transforms.wrap import wrap

Forward = Callable[[Tensor, ForwardContext], Tensor]


@dataclass(frozen=True)
class Record:
    kept: int
    """The bytes held for backward, besides the input."""
    keeps_input: bool
    output_shape: torch.Size
    forward_peak: int
    backward_peak: int
    work: collections.Counter[Any]
    stats: dict[str, Tensor]
    terms: list[Term]
    """Under `debug.layout_invariant`, these come before `backward_peak`, and no gradient is left."""


class Repeater:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.records: dict[Any, Record] = {}
        self.demands: dict[Any, Any] = {}
        """What each kind's dispatch has counted, which the step's statistics then send."""
        self.sums: GradientSums | None = None

    def apply(self, part: RankModel) -> None:
        self.sums = part.exact_sums
        for layer, block in part.model.blocks.items():
            recomputed = is_recomputed(layer, part.job.config.activation_checkpoint)
            wrap(block, functools.partial(self._repeat, block, f"layers.{layer}.", recomputed))

    def _repeat(
        self,
        block: Block,
        prefix: str,
        recomputed: bool,
        forward: Forward,
        x: Tensor,
        context: ForwardContext,
    ) -> Tensor:
        weights = [weight for weight in block.parameters() if weight.requires_grad]
        modules = tuple((type(m), getattr(m, "precision", None)) for m in block.modules())
        shapes = tuple(weight.shape for weight in weights)
        link = _link_of(block)
        room = link and link.lanes.sizes.table.tobytes()
        kind = modules, shapes, block.config.mixer.window, recomputed, x.requires_grad, room
        if kind not in self.records:
            self.records[kind] = self._record(forward, prefix, x, context, weights)
            self.demands[kind] = link and link.demands.pop()
        if link:
            link.demands.append(self.demands[kind])
        context.outputs.add({}, self.records[kind].stats)
        return _Repeat.apply(self, prefix, self.records[kind], x, *weights)

    def _record(
        self,
        forward: Forward,
        prefix: str,
        like: Tensor,
        context: ForwardContext,
        weights: list[Any],
    ) -> Record:
        outputs = Outputs()
        meter = self.meter
        outer, meter.usage = meter.usage, Usage()
        empty = meter.in_use()
        seed = like.new_empty(()).requires_grad_(like.requires_grad)
        x = seed.expand(like.shape).contiguous()
        out = forward(x, dataclasses.replace(context, outputs=outputs))
        forward_peak, with_input = meter.usage.peak - empty - like.nbytes, meter.in_use()
        del x
        keeps_input = meter.in_use() == with_input
        root = _Root.apply(with_losses(out, list(outputs.take_losses().values())))
        output_shape, output_bytes = out.shape, out.nbytes
        del out
        before, meter.usage.peak = meter.in_use(), 0
        terms = []
        if root.requires_grad and self.sums:
            terms = record_terms(meter, self.sums, prefix, root.backward, before + output_bytes)
        elif root.requires_grad:  # A frozen block with nothing trained below it has no backward.
            torch.autograd.grad(root, [seed, *weights] if like.requires_grad else weights)
        backward_peak = meter.usage.peak - before - output_bytes
        record = Record(
            max(0, before - empty - (like.nbytes if keeps_input else 0)),
            keeps_input,
            output_shape,
            forward_peak,
            backward_peak,
            meter.usage.work,
            outputs.stats,
            terms,
        )
        meter.usage = outer
        return record


def _link_of(block: Block) -> Any:
    is_linked = block.is_moe and isinstance(block.moe.dispatcher, AllToAllDispatcher)
    return held_by(block.moe.dispatcher.link) if is_linked else None  # type: ignore[attr-defined]


class _Root(torch.autograd.Function):
    """Stands for the next block: it holds nothing, and makes the output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.new_empty(ctx.shape)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, repeater: Repeater, prefix: str, record: Record, x: Tensor, *weights: Tensor
    ) -> Tensor:
        meter = repeater.meter
        ctx.meter, ctx.sums, ctx.prefix = meter, repeater.sums, prefix
        ctx.record, ctx.weights, ctx.input_shape = record, weights, x.shape
        meter.usage.work.update(record.work)
        with meter.allocating("activations"):
            kept, out = (
                x.new_empty(record.kept, dtype=torch.uint8),
                x.new_empty(record.output_shape),
            )
        meter.touch(max(0, record.forward_peak - record.kept - out.nbytes))
        ctx.save_for_backward(kept, x if record.keeps_input else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        meter, record, kept = ctx.meter, ctx.record, ctx.saved_tensors[0]
        level = repeat_terms(meter, ctx.sums, ctx.prefix, record.terms, kept)
        meter.touch(max(0, record.backward_peak - level))
        # The real block frees what it kept as it goes, so its gradients never sit on top of it all.
        meter.release(kept)
        with meter.allocating("gradients"):
            grads = [None if ctx.sums else torch.empty_like(weight) for weight in ctx.weights]
        with meter.allocating("activations"):
            of_input = grad.new_empty(ctx.input_shape) if ctx.needs_input_grad[3] else None
        return None, None, None, of_input, *grads
