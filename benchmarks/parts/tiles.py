"""Retunes the Triton matmuls' tile sizes on this machine's GPU, and rewrites their table.

A candidate counts only if it builds, spills no registers and gives the values of `grouped_mm`.
The table is saved after each kernel, so an interrupted run keeps what it found.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.arguments import positive
from benchmarks.timing import seconds
from titanlite import load_config
from titanlite.models import resolve
from titanlite.nn.config import ModelConfig
from titanlite.ops.backends import pytorch_kernels, triton_obstacle
from titanlite.ops.experts.grouped import ExpertTiling, sort_pairs
from titanlite.ops.experts.grouped_matmuls import GroupedMatmuls
from titanlite.ops.experts.rows import TorchRows
from titanlite.ops.experts.stages import Matmuls
from titanlite.ops.triton import launch
from titanlite.ops.triton.experts import TritonMatmuls

Tile = tuple[int, ...]
BLOCKS = [(128, 256, 8), (256, 128, 8), (128, 128, 8), (128, 128, 4), (128, 64, 8), (64, 128, 4)]
DEPTHS = [(32, 4), (64, 3), (64, 4)]
# The weight's kernel loads an index and then a row, and Triton shares the stages between the two.
GATHERING_DEPTHS = [(32, 7), (64, 5), (64, 7)]


@dataclass(frozen=True)
class Case:
    kernel: str
    n: int
    k: int
    call: Callable[[Matmuls], Any]


class Rejected(Exception):
    """A candidate does not count. The message says why."""


def layer(shape: ModelConfig, tokens: int, device: torch.device) -> tuple[ExpertTiling, list[Case]]:
    """Return one layer's six matmuls. Their pre-activation is exact, so that all clamp it alike."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    experts, dim, hidden = shape.num_experts, shape.dim, shape.moe_inter_dim

    def normal(*size: int) -> Tensor:
        return torch.randn(size, device=device, dtype=dtype)

    x = normal(tokens, dim).sign() * (torch.rand(tokens, dim, device=device) < 16 / dim)
    grad, w2 = normal(tokens, dim), normal(experts, dim, hidden)
    w13 = normal(experts, 2 * hidden, dim).round_()
    b13 = normal(experts, 2 * hidden).round_() if shape.moe_bias else None
    scores, ids = torch.rand(tokens, experts, device=device).topk(shape.top_k)
    workspace = pytorch_kernels(device, dtype).workspace_of_experts
    # Outside training the sort adds no padding, which might hold NaN.
    order = sort_pairs(ids, experts, None, training=False)
    tiling = ExpertTiling(order, scores, x, shape.swiglu_limit, False, workspace)
    pre, weighted = GroupedMatmuls(tiling, TorchRows(tiling, ids)).up(x, w13, b13)
    return tiling, [
        Case("up", hidden, dim, lambda m: m.up(x, w13, b13)),
        Case("down", dim, hidden, lambda m: m.down(weighted, w2.mT)),
        Case("down", dim, 2 * hidden, lambda m: m.down(pre, w13)),
        Case("back", hidden, dim, lambda m: m.back(grad, w2, pre, b13)),
        Case("weight", hidden, dim, lambda m: m.weight_gradient(grad, weighted, True)),
        Case("weight", dim, 2 * hidden, lambda m: m.weight_gradient(grad, pre, False)),
    ]


def candidates(case: Case, device: torch.device) -> Iterator[Tile]:
    """Yield the table's present tile first."""
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    yield tuple(launch.tile(case.kernel, case.n, case.k, like).values())
    for rows, columns, warps in BLOCKS:
        for depth, stages in GATHERING_DEPTHS if case.kernel == "weight" else DEPTHS:
            # `up` holds two tiles, the gate's and the up-projection's.
            yield rows, columns // (2 if case.kernel == "up" else 1), depth, warps, stages


def launch_unless_it_spills(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    if getattr(kernel[grid](*arguments, **constants), "n_spills", 0):
        raise Rejected("it spills registers")


def milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench

        return do_bench(call, return_mode="median")
    return 1000 * seconds(call, device)


def measure(case: Case, tiling: ExpertTiling, sizes: Tile, expected: Any) -> float:
    """Return the milliseconds that the kernel takes with this tile, unless it is rejected."""
    tiles, matmuls = dict(zip(launch.FIELDS, sizes, strict=True)), TritonMatmuls(tiling)
    with (
        mock.patch.object(launch, "run", launch_unless_it_spills),
        mock.patch.object(launch, "tile", lambda *_: tiles),
    ):
        check_values(case, matmuls, expected)
        return milliseconds(lambda: case.call(matmuls), tiling.tokens.device)


def check_values(case: Case, matmuls: Matmuls, expected: Any) -> None:
    # With NaN in fresh memory, a tile left unwritten cannot inherit the last candidate's values.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        found = case.call(matmuls)
    finally:
        torch.use_deterministic_algorithms(False)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for actual, wanted in pairs:
        error = (actual - wanted).norm(dtype=torch.float32) / wanted.norm(dtype=torch.float32)
        if not error < 2e-2:
            raise Rejected(f"it is off by {error:.2g} of the norm")


def tune(case: Case, tiling: ExpertTiling, tiles: list[Tile]) -> Tile | None:
    from triton.errors import TritonError

    ids = torch.searchsorted(tiling.order.ends, tiling.order.slots, right=True)
    plain = GroupedMatmuls(tiling, TorchRows(tiling, ids))
    expected = case.call(plain)
    baseline = milliseconds(lambda: case.call(plain), tiling.tokens.device)
    print(f"{case.kernel} {case.n}x{case.k}: the PyTorch path takes {baseline:.3f} ms", flush=True)
    times = {}
    for sizes in tiles:
        try:
            times[sizes] = measure(case, tiling, sizes, expected)
            print(f"  {sizes}: {times[sizes]:.3f} ms", flush=True)
        except (Rejected, TritonError) as error:
            print(f"  {sizes}: rejected, {str(error).splitlines()[0]}", flush=True)
    return min(times, key=times.__getitem__, default=None)


def save(path: Path, arch: str, case: Case, sizes: Tile) -> None:
    table = json.loads((path if path.exists() else launch.TABLE).read_text())
    table.setdefault(arch, {}).setdefault(case.kernel, {})[f"{case.n}x{case.k}"] = sizes
    text = re.sub(r"\[[^]]*]", lambda m: str(json.loads(m[0])), json.dumps(table, indent=2))
    draft = path.with_suffix(".tmp")
    draft.write_text(text + "\n")
    draft.replace(path)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = "Any --model.key=value chooses the shape."
    add = parser.add_argument
    add("config", nargs="?", type=Path, help="a training config, for its model's shape")
    add("--tokens", type=positive, default=16384, help="tokens in a microbatch (default: 16384)")
    add("--candidates", type=positive, help="try only this many tiles for each matmul")
    add(
        "--out",
        type=Path,
        default=launch.TABLE,
        help="the table to update (default: the package's)",
    )
    args, overrides = parser.parse_known_args(words)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := triton_obstacle(device):
        parser.error(f"the kernels cannot be tuned here: {obstacle}.")
    if device.type == "cpu" and args.out == launch.TABLE:
        parser.error("the interpreter's timings only check this part. Give another --out.")
    if not args.out.parent.is_dir():
        parser.error(f"--out {args.out} is in a folder that does not exist.")
    shape = resolve(load_config(args.config, overrides))[1]
    if not shape.moe_layers:
        parser.error("this model has no experts. Try train_configs/gpt_oss_20b.toml.")

    arch, failed = launch.architecture(device), False
    tiling, cases = layer(shape, args.tokens, device)
    for case in cases:
        best = tune(case, tiling, list(dict.fromkeys(candidates(case, device)))[: args.candidates])
        print(f"  {arch} gets {best}" if best else "  no tile is right, so the table keeps its own")
        if best:
            save(args.out, arch, case, best)
        failed |= best is None
    return int(failed)
