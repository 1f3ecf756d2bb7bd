"""Counts the bytes that a layer moves in bf16 and in this card's 8-bit formats, on the dry GPU.

The layers are one rank's of the shipped jobs, forward and backward. docs/quantization.md has the
figures.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.markdown import Row, print_rows
from benchmarks.workloads import on_dry_gpu
from titanlite.ops.backends import pytorch_kernels
from titanlite.ops.compiler import compiled
from titanlite.ops.experts.routed import ExpertWeights, routed_experts
from titanlite.ops.quant.formats import Precision, native_recipes
from titanlite.ops.quant.linear import quantized_linear

GIB = 2**30
CUDA = torch.device("cuda", 0)


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.empty(s, dtype=torch.bfloat16, device=CUDA, requires_grad=True) for s in shapes]


def _experts(recipe: str, backend: str) -> Callable[[], object]:
    """DeepSeek 16B's eight experts on a rank, with a row for each of 49,152 pairs."""
    x, w13, w2 = _leaves((49152, 2048), (8, 2816, 2048), (8, 2048, 1408))
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=CUDA)
    scores = torch.ones(len(x), 1, device=CUDA, requires_grad=True)
    kernels = pytorch_kernels(CUDA, x.dtype).using("experts", backend)
    layer = functools.partial(routed_experts, kernels=kernels, precision=Precision(recipe))
    weights = ExpertWeights(w13, w2)
    return lambda: torch.autograd.grad(layer(x, ids, scores, weights), (x, scores, w13, w2), x)


def _feed_forward(recipe: str, is_compiled: bool) -> Callable[[], object]:
    """Llama 3 8B's, on 8,192 tokens."""
    tensors = _leaves((8192, 4096), (14336, 4096), (14336, 4096), (4096, 14336))
    linear: Any = F.linear
    if recipe:
        linear = functools.partial(quantized_linear, precision=Precision(recipe))

    def layer(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
        return linear(F.silu(linear(x, w1)) * linear(x, w3), w2)

    run = compiled(layer, "inductor") if is_compiled else layer
    return lambda: torch.autograd.grad(run(*tensors), tensors, tensors[0])


def _row(layer: str, recipe: str, fused: Callable[[], object], plain: Callable[[], object]) -> Row:
    from tests.dry_gpu.counts import Traffic
    from tests.dry_gpu.kernels import observing

    counted = []
    for step in (plain, fused):
        step()
        with observing(traffic := Traffic()):
            step()
        counted.append(traffic)
    return {
        "Layer": layer,
        "Format": recipe or "bf16",
        "Moved unfused, GiB": f"{counted[0].moved.total() / GIB:.2f}",
        "Moved, GiB": f"{counted[1].moved.total() / GIB:.2f}",
        "With the matmuls' operands, GiB": f"{(counted[1].moved.total() + counted[1].matmul_bytes) / GIB:.2f}",
    }


def _rows() -> Iterator[Row]:
    for recipe in ["", *native_recipes(CUDA, grouped=True)]:
        steps = (_experts(recipe, backend) for backend in ("grouped_triton", "grouped_mm"))
        yield _row("Experts", recipe, *steps)
    for recipe in ["", *native_recipes(CUDA, grouped=True)]:
        yield _row(
            "Feed-forward", recipe, _feed_forward(recipe, True), _feed_forward(recipe, False)
        )


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.parse_args(words)
    if not on_dry_gpu():
        parser.error("this needs the dry GPU. Run: scripts/dry_gpu.sh python -m benchmarks bytes")
    print_rows(_rows())
    return 0
