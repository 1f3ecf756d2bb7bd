"""Times an op's forward and backward on the card, at a job's shapes.

The inputs come from a generator of their own, so a trial leaves the run's random state alone.
"""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from titanlite.ops.attention.causal import attention
from titanlite.ops.attention.flash import Mask
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.routed import ExpertWeights, routed_experts

REPEATS = 5
DOCUMENT_LENGTHS = (200, 500, 1100, 300, 2000)
"""Packed rows are timed with these, in turn."""

Pass = Callable[[Kernels], object]


@dataclass(frozen=True)
class AttentionTrial:
    rows: int
    seq: int
    heads: int
    kv_heads: int
    qk_width: int
    v_width: int
    v_stride: int
    """The values are a slice of heads of this width."""
    has_sinks: bool
    windows: tuple[int, ...]
    """Each is run once. 0 is no window."""
    has_documents: bool

    def prepare(self, random: torch.Generator, dtype: torch.dtype) -> Pass:
        q, k, v = (
            _leaf(random, dtype, self.rows, self.seq, heads, width)
            for heads, width in (
                (self.heads, self.qk_width),
                (self.kv_heads, self.qk_width),
                (self.kv_heads, self.v_stride),
            )
        )
        v = v[..., -self.v_width :]
        sinks = _leaf(random, dtype, self.heads) if self.has_sinks else None
        documents = self._documents(random.device) if self.has_documents else None

        def run(kernels: Kernels) -> None:
            for window in self.windows:
                mask = Mask(window, documents)
                out = attention(q, k, v, sinks, mask, self.qk_width**-0.5, kernels)
                torch.autograd.grad(out, (q, k, v), out.detach())

        return run

    def _documents(self, device: torch.device) -> Tensor:
        every_start = itertools.accumulate(itertools.cycle(DOCUMENT_LENGTHS), initial=0)
        starts = list(itertools.takewhile(lambda start: start < self.seq, every_start))
        offsets = [row * self.seq + start for row in range(self.rows) for start in starts]
        return torch.tensor([*offsets, self.rows * self.seq], dtype=torch.int32, device=device)


@dataclass(frozen=True)
class ExpertsTrial:
    """A rank's own experts, under random routing."""

    tokens: int
    """On each of the `peers`."""
    peers: int
    rows: int
    """The tokens that arrive, with the blank ones."""
    capacity: int | None
    top_k: int
    experts: int
    dim: int
    hidden: int
    limit: float
    has_biases: bool
    workspace: int

    def prepare(self, random: torch.Generator, dtype: torch.dtype) -> Pass:
        shapes = [(2 * self.hidden, self.dim), (self.dim, self.hidden)]
        biases = [(2 * self.hidden,), (self.dim,)] if self.has_biases else []
        weights = [_leaf(random, dtype, self.experts, *shape) for shape in (*shapes, *biases)]
        x = _leaf(random, dtype, self.rows, self.dim)
        scores = _leaf(random, torch.float32, self.rows, self.top_k)
        logits = _leaf(random, dtype, self.peers * self.tokens, self.peers * self.experts)
        ids = logits.topk(self.top_k).indices.clamp(max=self.experts)
        is_elsewhere = (ids == self.experts).all(1)
        ids = ids[is_elsewhere.int().argsort(stable=True)[: self.rows]]
        options: dict[str, Any] = {"limit": self.limit, "capacity": self.capacity}

        def run(kernels: Kernels) -> None:
            out = routed_experts(
                x, ids, scores, ExpertWeights(*weights), kernels=kernels, **options
            )
            torch.autograd.grad(out, (x, scores, *weights), out.detach())

        return run


Trial = AttentionTrial | ExpertsTrial


def milliseconds(run: Callable[[], object]) -> float:
    """Return the median of a few calls, after one that builds the kernels."""
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))


def _leaf(random: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device=random.device)
    return values.normal_(std=0.1, generator=random).requires_grad_()
