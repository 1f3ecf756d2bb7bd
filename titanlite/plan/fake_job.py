"""Stands in for the other ranks and for the card, so that the trainer's own code can be traced."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite import torch_private
from titanlite.ops import compiler, matmul
from titanlite.ops.attention import cudnn, flash_release
from titanlite.ops.backends import Target
from titanlite.ops.delta_rule import fla
from titanlite.ops.delta_rule.gated import forward_outputs
from titanlite.ops.triton import launch
from titanlite.parallel.layout import Layout
from titanlite.parallel.mesh import World


class _FakeWorld(World):
    def new_patient_group(self) -> None:
        return None

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.layout.ranks


@contextlib.contextmanager
def fake_world(layout: Layout, rank: int) -> Iterator[World]:
    """Yield one rank of a job in which every collective returns at once."""
    store = torch_private.fake_store()
    dist.init_process_group("fake", rank=rank, world_size=layout.ranks, store=store)
    try:
        yield _FakeWorld(layout, torch.device("cpu"))
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_kernels(target: Target) -> Iterator[None]:
    """Let fake CPU tensors take `target`'s path. A kernel's caller has allocated its outputs."""

    def needs_upcast(a: Tensor) -> bool:
        return a.dtype == torch.float32 or not target.is_gpu or torch.compiler.is_compiling()

    def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        batch, seq, heads, _ = q.shape
        lse = q.new_empty(batch, heads, seq, dtype=torch.float32)
        return q.new_empty(batch, seq, heads, v.shape[-1]), lse

    def cudnn_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in (q, k, v)]

    with (
        mock.patch.multiple(cudnn, forward=cudnn_forward, backward=cudnn_backward),
        mock.patch.multiple(fla, forward=_fla_forward, backward=_fla_backward),
        mock.patch.object(flash_release, "activate", lambda _: None),
        mock.patch.object(matmul, "needs_upcast", needs_upcast),
        # The model of the compiler's fusions knows only fixed sizes.
        mock.patch.object(compiler, "with_any_rows", lambda tensor: tensor),
        mock.patch.object(launch, "run", lambda *_: None),
    ):
        yield


def _fla_workspace(k: Tensor, v: Tensor, keys: int, values: int, states: int) -> Tensor:
    """Allocate so many keys and values for each token and value head, and states for each chunk."""
    key, value = k.shape[-1], v.shape[-1]
    return v.new_empty(
        *v.shape[:3], keys * key + values * value + states * key * value // fla.CHUNK
    )


def _fla_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    _held = _fla_workspace(k, v, keys=1, values=2, states=1)
    return forward_outputs(q, k, v, g, beta, "fla")


def _fla_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, sums: Tensor, inverses: Tensor
) -> list[Tensor]:
    _held = _fla_workspace(k, v, keys=3, values=3, states=2)
    return [each.new_empty(each.shape) for each in (q, k, v, sums, beta)]
