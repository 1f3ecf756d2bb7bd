"""Retunes the Triton matmuls' tile sizes on this machine's GPU, and rewrites their table.

A candidate counts only if it builds, spills no registers and gives the values of `grouped_mm`.
The table is saved after each kernel, so an interrupted run keeps what it found.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from titanlite.config.load import load_config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.shape import Shape
from titanlite.ops.choices import triton_obstacle
from titanlite.ops.experts import Matmuls
from titanlite.ops.experts_torch import TorchMatmuls
from titanlite.ops.grouped import Work, sort_pairs
from titanlite.ops.kernels import choose_kernels
from titanlite.ops.triton.experts import TritonMatmuls
from titanlite.ops.triton.launch import FIELDS, TABLE, architecture, tile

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
    pass


def layer(shape: Shape, tokens: int, device: torch.device) -> tuple[Work, list[Case]]:
    """One layer's six matmuls, on inputs whose pre-activation is exact, so that clamps agree."""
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
    workspace = choose_kernels(device, dtype, None).workspace
    order = sort_pairs(ids, experts, None, training=False)  # No padding, which may hold NaN.
    work = Work(order, scores, x, shape.swiglu_limit, False, workspace)
    pre, weighted = TorchMatmuls(work, "").up(x, w13, b13)
    return work, [
        Case("up", hidden, dim, lambda m: m.up(x, w13, b13)),
        Case("down", dim, hidden, lambda m: m.down(weighted, w2.mT)),
        Case("down", dim, 2 * hidden, lambda m: m.down(pre, w13)),
        Case("back", hidden, dim, lambda m: m.back(grad, w2, pre)),
        Case("weight", hidden, dim, lambda m: m.weight_gradient(grad, weighted, True)),
        Case("weight", dim, 2 * hidden, lambda m: m.weight_gradient(grad, pre, False)),
    ]


def candidates(case: Case, arch: str) -> Iterator[Tile]:
    yield tuple(tile(arch, case.kernel, case.n, case.k, torch.bfloat16).values())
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
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def measure(case: Case, work: Work, sizes: Tile, expected: Any) -> float:
    tiles = dict(zip(FIELDS, sizes, strict=True))
    matmuls = TritonMatmuls(work, launch_unless_it_spills, lambda *_: tiles)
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
    return milliseconds(lambda: case.call(matmuls), work.tokens.device)


def tune(case: Case, work: Work, tiles: list[Tile]) -> Tile | None:
    from triton.errors import TritonError

    plain = TorchMatmuls(work, "")
    expected = case.call(plain)
    baseline = milliseconds(lambda: case.call(plain), work.tokens.device)
    print(f"{case.kernel} {case.n}x{case.k}: the PyTorch path takes {baseline:.3f} ms", flush=True)
    times = {}
    for sizes in tiles:
        try:
            times[sizes] = measure(case, work, sizes, expected)
            print(f"  {sizes}: {times[sizes]:.3f} ms", flush=True)
        except (Rejected, TritonError) as error:
            print(f"  {sizes}: rejected, {str(error).splitlines()[0]}", flush=True)
    return min(times, key=times.__getitem__, default=None)


def save(path: Path, arch: str, case: Case, sizes: Tile) -> None:
    table = json.loads((path if path.exists() else TABLE).read_text())
    table.setdefault(arch, {}).setdefault(case.kernel, {})[f"{case.n}x{case.k}"] = sizes
    text = re.sub(r"\[[^]]*]", lambda m: str(json.loads(m[0])), json.dumps(table, indent=2))
    draft = path.with_suffix(".tmp")
    draft.write_text(text + "\n")
    draft.replace(path)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any --model.key=value chooses the shape.", allow_abbrev=False
    )
    add = parser.add_argument
    add("config", nargs="?", type=Path, help="a training config, for its model's shape")
    add("--tokens", type=int, default=16384, help="tokens in a microbatch (default: 16384)")
    add("--candidates", type=int, help="try only this many tiles for each matmul")
    add("--out", type=Path, default=TABLE, help="the table to update (default: the package's)")
    args, overrides = parser.parse_known_args(words)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.tokens < 1 or (args.candidates is not None and args.candidates < 1):
        parser.error("--tokens and --candidates should be at least 1.")
    if obstacle := triton_obstacle(device):
        parser.error(f"the kernels cannot be tuned here: {obstacle}.")
    if device.type == "cpu" and args.out == TABLE:
        parser.error("the interpreter's timings only check this script. Give another --out.")
    if not args.out.parent.is_dir():
        parser.error(f"--out {args.out} is in a folder that does not exist.")
    try:
        shape = resolve(load_config(args.config, overrides).model)[1]
    except UserError as error:
        parser.error(str(error))
    if not shape.moe_layers:
        parser.error("this model has no experts. Try train_configs/gpt_oss_20b.toml.")

    arch, failed = architecture(device), False
    work, cases = layer(shape, args.tokens, device)
    for case in cases:
        best = tune(case, work, list(dict.fromkeys(candidates(case, arch)))[: args.candidates])
        print(f"  {arch} gets {best}" if best else "  no tile is right, so the table keeps its own")
        if best:
            save(args.out, arch, case, best)
        failed |= best is None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
