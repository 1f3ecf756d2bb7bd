"""Measures what `training.workspace_mib` bounds, and what that costs."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import counting, timing, workloads
from benchmarks.results import Cases, Result
from benchmarks.stacks.titanlite import experts
from benchmarks.workloads import Layer, Routed, Selection, Setup
from titanlite.ops.backends import MIB, pytorch_kernels
from titanlite.ops.experts.routed import ExpertWeights, routed_experts

UNBOUNDED_MIB = 2**20
TOP_KS = (8, 32, 192)


def cases(setup: Setup, selection: Selection) -> Cases:
    yield "bound", functools.partial(bound, setup)
    yield "growth", functools.partial(growth, setup)
    yield "price", functools.partial(price, setup)
    yield "price, wide", functools.partial(price, setup, wide=True)


def wide_layer(setup: Setup) -> tuple[Layer, float]:
    """Return a layer whose [tokens, top-k, dim] tensor is 16 budgets in fp32, and the budget in MiB."""
    # No block of columns is 24 or 48 wide, so width tells the experts' own tensors from pieces.
    if setup.tiny:
        return Layer(64, 256, 24, 32, 40), 1 / 8
    return Layer(8192, 1024, 24, 32, 256), 64


def naive_experts(x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
    """Run the experts by plain autograd, which builds the whole [tokens, top-k, dim] tensor."""
    order = ids.flatten().argsort(stable=True)
    sizes = ids.flatten().bincount(minlength=len(w13)).tolist()
    outputs = []
    for rows, first, second in zip(x[order // ids.shape[1]].split(sizes), w13, w2, strict=True):
        gate, up = F.linear(rows, first).chunk(2, dim=-1)
        outputs.append(F.linear(F.silu(gate) * up, second))
    each = torch.cat(outputs)[order.argsort()].unflatten(0, ids.shape)
    return (each * scores[..., None]).sum(1).to(x.dtype)


def _weights(layer: Layer, like: Tensor) -> list[Tensor]:
    shapes = (2 * layer.hidden, layer.dim), (layer.dim, layer.hidden)
    return [like.new_empty(layer.experts, *s).normal_(std=0.02).requires_grad_() for s in shapes]


def _gradients(
    inputs: Routed, weights: list[Tensor], budget_mib: float | None
) -> tuple[Tensor, ...]:
    """Return the gradients of the input, scores and weights. No budget means plain autograd."""
    x, ids, scores, grad = inputs
    if budget_mib is None:
        out = naive_experts(x, ids, scores, *weights)
    else:
        kernels = pytorch_kernels(x.device, x.dtype, budget_mib)
        out = routed_experts(x, ids, scores, ExpertWeights(*weights), kernels=kernels)
    return torch.autograd.grad(out, [x, scores, *weights], grad)


def _largest(layer: Layer, allocations: list[counting.Allocation]) -> dict[str, int]:
    """Return the largest tensor of each kind, leaving out the whole output and gradients."""
    results = {
        (layer.tokens, layer.dim),
        (layer.experts, 2 * layer.hidden, layer.dim),
        (layer.experts, layer.dim, layer.hidden),
    }
    largest = {"piece_bytes": 0, "expert_width_bytes": 0, "weight_block_bytes": 0, "index_bytes": 0}
    for shape, floating, size in allocations:
        if shape in results:
            continue
        if len(shape) == 2 and shape[1] in (layer.hidden, 2 * layer.hidden):
            kind = "expert_width_bytes"
        elif len(shape) == 3 and shape[0] == layer.experts:
            kind = "weight_block_bytes"
        else:
            kind = "piece_bytes" if floating else "index_bytes"
        largest[kind] = max(largest[kind], size)
    return largest


def bound(setup: Setup) -> Result:
    """Run the wide layer within its budget and by plain autograd, and compare them."""
    torch.manual_seed(0)
    layer, budget_mib = wide_layer(setup)
    inputs = layer.inputs(setup)
    weights = _weights(layer, inputs.x)
    gradients: list[tuple[Tensor, ...]] = []

    def run(mib: float | None) -> counting.Traffic:
        return counting.traffic(
            lambda: gradients.append(_gradients(inputs, weights, mib)), setup.device
        )

    ours, naive = run(budget_mib), run(None)
    gaps = [(a - b).float().norm() / b.float().norm() for a, b in zip(*gradients, strict=True)]
    return {
        "work": dataclasses.asdict(layer),
        "budget_bytes": budget_mib * MIB,
        "piece_bytes": _largest(layer, ours.allocations)["piece_bytes"],
        "naive_piece_bytes": _largest(layer, naive.allocations)["piece_bytes"],
        "gradient_gap": max(gaps).item(),
    }


def growth(setup: Setup) -> Result:
    """Trace the wide layer at each top-k. On the meta device a grouped matmul needs bf16."""
    layer, budget_mib = wide_layer(setup)
    layer = dataclasses.replace(layer, experts=256)
    # Even the narrowest block has 8 columns, which a tiny budget cannot hold at top 192.
    budget_mib *= 2 if setup.tiny else 1
    rows = []
    for top_k in TOP_KS:
        with torch.device("meta"):
            x = torch.empty(layer.tokens, layer.dim, dtype=torch.bfloat16, requires_grad=True)
            scores = torch.empty(layer.tokens, top_k, requires_grad=True)
        inputs = Routed(x, scores.long(), scores, x.detach())
        weights = _weights(layer, x)
        with counting.Traffic(x.device) as seen:
            _gradients(inputs, weights, budget_mib)
        whole = x.nbytes * top_k
        rows.append({"top_k": top_k, "whole_bytes": whole, **_largest(layer, seen.allocations)})
    return {"budget_bytes": budget_mib * MIB, "rows": rows}


def price(setup: Setup, wide: bool = False) -> Result:
    """Time the benchmark's layer, or the wide one, under the default budget and under none."""
    layer = wide_layer(setup)[0] if wide else workloads.layer(setup)
    if setup.device.type == "cpu" and not setup.tiny:
        layer = dataclasses.replace(layer, tokens=8192)  # Fewer would fit in one block.
    runs = {
        name: experts(layer, setup, False, mib).step
        for name, mib in (("default", None), ("unbounded", UNBOUNDED_MIB))
    }
    return {
        "work": dataclasses.asdict(layer),
        "budget_bytes": pytorch_kernels(setup.device, setup.dtype).workspace_of_experts,
        "whole_bytes": layer.tokens * layer.top_k * layer.dim * setup.dtype.itemsize,
        "seconds": timing.compare(runs, setup.device, setup.rounds),
    }
