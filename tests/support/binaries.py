"""Compiles a launch for a card that is not here, exactly as the JIT would, and reads the binary."""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature  # Private in 3.6 and 3.7.

from titanlite import torch_private
from titanlite.ops.adam import AdamStep, Moments, Trained
from titanlite.ops.attention.causal import has_widths
from titanlite.ops.attention.flash import Mask
from titanlite.ops.experts import grouped
from titanlite.ops.experts.quantized import alignment
from titanlite.ops.experts.spread import Room
from titanlite.ops.rounding import Noise
from titanlite.ops.triton import adam, attention, exact_sums, launch, rounding
from titanlite.ops.triton.choose import choose_experts
from titanlite.ops.triton.experts import TritonMatmuls
from titanlite.ops.triton.loss import cross_entropy
from titanlite.ops.triton.quantized_experts import FusedQuantizedMatmuls
from titanlite.ops.triton.rows import TritonRows, sum_present
from titanlite.ops.triton.sort import sort_pairs
from titanlite.ops.triton.spread import spread

ROW_KERNELS = [
    "count",
    "place",
    "gather",
    "gather_8_bits",
    "activate",
    "activate_backward",
    "sum_present",
    "adam",
    "adam_bf16_moments",
    "round",
]
ATTENTION = ["attention", "attention_queries", "attention_keys", "attention_values"]
SCORE_KERNELS = ["gates", "score_gradient"]


class Binary(NamedTuple):
    registers: int
    spilled: int  # bytes of stack and local memory
    shared: int
    tensor_memory: int  # columns
    ptx: str


def build(call, arch):
    kernel, arguments, constants = call
    target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, constants, *bind(*arguments, **constants))
    built = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        words = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(words, text=True)
    used = {name: int(size) for name, size in re.findall(r"([A-Z]+):(\d+)", report)}
    return Binary(
        used["REG"],
        used["STACK"] + used["LOCAL"],
        built.metadata.shared,
        built.metadata.tmem_size or 0,
        built.asm["ptx"],
    )


def launches(shape, arch, dtype=torch.bfloat16, tokens=32768):
    """By name, what the forward and backward of one layer and of the loss would launch."""
    seen = []

    def record(kernel, grid, arguments, constants):
        seen.append((kernel, arguments, constants))

    with mock.patch.multiple(launch, run=record, architecture=lambda _: arch):
        return _run_every_kernel(shape, dtype, tokens, seen)


def _run_every_kernel(shape, dtype, tokens, seen):
    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    logits, labels = empty(8, shape.vocab_size, dtype=torch.float32), empty(8, dtype=torch.int64)
    cross_entropy(logits, labels, dtype, True, 1e-4, True)
    cross_entropy(logits, labels, dtype, False)
    found = {"loss": seen[0], "validation_loss": seen[1]}
    if has_widths("triton", shape.qk_width, shape.v_width):
        q, k = (empty(1, tokens, n, shape.qk_width) for n in (shape.n_heads, shape.kv_heads))
        v, sinks = empty(1, tokens, shape.kv_heads, shape.v_width), empty(shape.n_heads)
        mask = Mask(shape.sliding_window, empty(9, dtype=torch.int32))
        out, lse = attention.forward(q, k, v, sinks if shape.sinks else None, mask, 0.1)
        attention.backward(out, q, k, v, out, lse, mask, 0.1)
        found |= dict(zip(ATTENTION, [*seen[2:5], seen[-1]], strict=True))
    if not shape.moe_layers:
        return found

    experts, dim, hidden = shape.num_experts, shape.dim, shape.moe_inter_dim
    x, w13, w2 = empty(tokens, dim), empty(experts, 2 * hidden, dim), empty(experts, dim, hidden)
    sizes = tokens * shape.top_k, (tokens, shape.top_k), experts
    order = grouped.Sorted(*(torch.empty(s, dtype=torch.int32, device="meta") for s in sizes))
    scores = empty(tokens, shape.top_k, dtype=torch.float32)
    work = grouped.ExpertTiling(order, scores, x, shape.swiglu_limit, False, 2**30)
    matmuls = TritonMatmuls(work)
    pre, weighted = matmuls.up(x, w13, empty(experts, 2 * hidden) if shape.moe_bias else None)
    found["up"] = seen[-1]
    matmuls.down(weighted, w2.mT)
    found["down"], found["combine"] = seen[-2:]
    matmuls.down(pre, w13)
    found["input_gradient"] = seen[-2]
    matmuls.back(x, w2, pre, None)
    matmuls.weight_gradient(x, weighted, token_side_first=True)
    matmuls.weight_gradient(x, pre, token_side_first=False)
    matmuls.bias_gradient(pre)
    names = "back", "w2_gradient", "w13_gradient", "bias_gradient"
    found |= dict(zip(names, seen[-4:], strict=True))

    ids = empty(tokens, shape.top_k, dtype=torch.int64)
    bias = empty(experts, 2 * hidden) if shape.moe_bias else None
    sort_pairs(ids, experts, None)
    rows = TritonRows(work, ids, trains_bias=shape.moe_bias)
    rows.gather(x, work.all_rows)
    rows.gather(empty(tokens, dim, dtype=torch.uint8), work.all_rows)
    rows.activate(pre, bias)
    rows.activate_backward(weighted, work.all_rows, pre, bias, pre, weighted)
    if shape.moe_bias:
        seen.pop()  # The second stage of the bias's gradient, which is built above.
    sum_present(x, order.slots, empty(tokens, shape.top_k, dtype=torch.bool))
    master = empty(*w13.shape, dtype=torch.float32)
    step = AdamStep(1, 0.9, 0.9, 1, 1, True, 0, 1)
    adam.update(Trained(master, w13, Moments(master, master)), step)
    halves, noise = empty(*w13.shape, dtype=torch.bfloat16), Noise(7, dim, 2 * dim)
    adam.update(Trained(master, master, Moments(halves, halves), (noise, noise)), step)
    rounding.round_into(
        halves.view(torch.int16).flatten(), master.view(torch.int32).flatten(), noise
    )
    rows.gates()
    rows.score_gradient(scores.flatten(), empty(tokens, experts) if shape.moe_bias else None)
    groups = shape.num_expert_groups, shape.num_limited_groups, shape.group_top
    choose_experts(empty(tokens, experts, dtype=torch.float32), shape.top_k, *groups)
    room = Room(empty(8, dtype=torch.int32), tokens, 2)
    spread(empty(tokens, shape.top_k, dtype=torch.int64), scores, experts // 8, room)
    names = [*ROW_KERNELS, *SCORE_KERNELS, "choose", "spread"]
    return found | dict(zip(names, seen[-len(names) :], strict=True))


def exact_sum_launches(arch, dtype, count=2**24):
    """The launches that add eight terms to a shard's sums, and that read the sums."""
    seen = []

    def record(kernel, grid, arguments, constants):
        seen.append((kernel, arguments, constants))

    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    total, faults = empty(count, dtype=torch.int64), empty(2, dtype=torch.float32)
    with mock.patch.multiple(launch, run=record, architecture=lambda _: arch):
        exact_sums.add_terms(total, empty(8, count), 1.0, faults)
        exact_sums.read_total(total, empty(count))
    return seen


def quantizing_launches(shape, arch, recipe, tokens=8192):
    """Every distinct launch that makes 8-bit operands in a layer's forward and backward."""
    seen = {}

    def record(kernel, grid, arguments, constants):
        if kernel.fn.__module__.endswith("quantize_kernels"):
            absent = [leaf is None for leaf in tree_leaves(arguments)]
            seen[str((kernel.__name__, absent, constants))] = kernel, arguments, constants

    def empty(*size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype, device="meta")

    def multiply(a, b, *_, offs, out_dtype):
        return empty(*[len(offs)] * (b.dim() == 2), len(a), b.shape[-1])

    experts, dim, hidden = shape.num_experts, shape.dim, shape.moe_inter_dim
    x, w13, w2 = empty(tokens, dim), empty(experts, 2 * hidden, dim), empty(experts, dim, hidden)
    bias = empty(experts, 2 * hidden) if shape.moe_bias else None
    ids, scores = (empty(tokens, shape.top_k, dtype=t) for t in (torch.int64, torch.float32))
    with (
        mock.patch.multiple(launch, run=record, architecture=lambda _: arch),
        mock.patch.object(torch_private, "scaled_grouped_mm", multiply),
    ):
        order = sort_pairs(ids, experts, ids.numel(), alignment(recipe))
        work = grouped.ExpertTiling(
            order, scores, x, shape.swiglu_limit, True, 2**40, alignment(recipe)
        )
        wanted = ["x", "w13", "w2", *["b13"] * shape.moe_bias]
        forward, backward = (
            FusedQuantizedMatmuls(work, TritonRows(work, ids), recipe, names, False)
            for names in ([], wanted)
        )
        pre, _ = forward.up(x, w13, bias)
        grad_pre, _, _ = backward.back(torch.empty_like(x), w2, pre, bias)
        backward.weight_gradient(x, grad_pre, token_side_first=False)
    return list(seen.values())
