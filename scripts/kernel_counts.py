"""Counts the bytes moved and the FLOPs of one expert layer, forward and backward, on both paths.

These are counts, not timings: the layer is traced in bf16 on the meta device. Each kernel is
charged its operands once and its results once, and a gather is charged every row that it fetches.
"""

import argparse
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from titanlite.models import FAMILIES
from titanlite.nn.shape import Shape
from titanlite.ops import experts
from titanlite.ops.experts_torch import TorchMatmuls
from titanlite.ops.grouped import Work
from titanlite.ops.kernels import choose_kernels
from titanlite.ops.triton.experts import TritonMatmuls

aten = torch.ops.aten
MODELS = [("deepseek_v3", "16B"), ("gpt_oss", "20b"), ("deepseek_v3", "671B")]
ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten._unsafe_view}
OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten.new_zeros, aten.new_ones, aten.zeros_like}


def size(*trees: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(trees) if isinstance(leaf, Tensor))


class Counts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.flops = self.kernels = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out, op = func(*args, **kwargs), func.overloadpacket
        if func.is_view or op in ALLOCATIONS:
            return out
        read, written = size(args), size(out)
        if op in OVERWRITES:
            read = size(args[1:])
        elif op in (aten.index_select, aten.gather):
            read = size(args[1:], out)
        elif op in (aten._embedding_bag, aten._embedding_bag_forward_only):
            read, written = size(args[1]) + args[1].numel() * size(args[0][0]), size(out[0])
        elif op is aten._grouped_mm:
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif op in (aten.mm, aten.addmm_):
            self.flops += 2 * args[-2].numel() * args[-1].shape[-1]
        self.bytes += read + written
        self.kernels += 1
        return out

    def launch(self, kernel: Any, grid: Any, arguments: Any, constants: dict[str, Any]) -> None:
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        self.bytes += size(arguments)
        self.kernels += 1
        if "inputs" in named:
            self.flops += 2 * named["inputs"].numel() * named["out"].shape[1]
        elif "BK" in constants:
            side = "left" if constants.get("GATHER_LEFT", True) else "right"
            gathered, rows = named.get(side, arguments[0]), len(named["tokens"])
            self.bytes += (rows - len(gathered)) * size(gathered[0])
            weight = next(named[name] for name in ("w13", "w2", "out") if name in named)
            self.flops += 2 * rows * weight[0].numel()


def count(shape: Shape, tokens: int, path: str) -> Counts:
    def empty(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(sizes, dtype=dtype, device="meta")

    def matmuls(work: Work, *_: Any) -> experts.Matmuls:
        return TritonMatmuls(work, counts.launch) if path == "triton" else TorchMatmuls(work, "")

    dim, hidden, n = shape.dim, shape.moe_inter_dim, shape.num_experts
    x, w13, w2 = empty(tokens, dim), empty(n, 2 * hidden, dim), empty(n, dim, hidden)
    b13, b2 = (empty(n, 2 * hidden), empty(n, dim)) if shape.moe_bias else (None, None)
    ids = empty(tokens, shape.top_k, dtype=torch.int64)
    operands = x, ids, empty(*ids.shape, dtype=torch.float32), w13, w2
    workspace, limit = choose_kernels(x.device, x.dtype, None).workspace, shape.swiglu_limit
    needs = [True] * 4 + [shape.moe_bias] * 2
    # A custom op would show only its fake kernel. `_init_fn`, its body, is private in 2.11 to 2.13.
    forward, backward = experts.experts_forward._init_fn, experts.experts_backward._init_fn
    with Counts() as counts, mock.patch.object(experts, "_matmuls", matmuls):
        out, *saved = forward(*operands, b13, b2, limit, None, workspace)
        backward(out, *operands, b2, *saved, limit, False, workspace, needs)
    return counts


def table(tokens: int) -> str:
    lines = [
        f"Counts, not timings, for one layer's forward and backward on {tokens:,} tokens in bf16:",
        "",
        "| Shape | Path | GiB moved | Of PyTorch's | Matmul TFLOP | Kernels |",
        "|---|---|---|---|---|---|",
    ]
    for family, flavor in MODELS:
        shape = FAMILIES[family].flavors[flavor]
        found = {path: count(shape, tokens, path) for path in ("grouped_mm", "triton")}
        lines += [
            f"| {family} {flavor} | {path} | {counts.bytes / 2**30:.1f} "
            f"| {counts.bytes / found['grouped_mm'].bytes:.2f} | {counts.flops / 1e12:.2f} "
            f"| {counts.kernels} |"
            for path, counts in found.items()
        ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384, help="default: 16384")
    tokens = parser.parse_args().tokens
    if tokens < 1:
        parser.error(f"--tokens {tokens} should be at least 1.")
    print(table(tokens))


if __name__ == "__main__":
    main()
