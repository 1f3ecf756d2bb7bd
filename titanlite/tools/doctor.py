"""`titanlite doctor`: checks this machine's fast paths, and prints a table for a bug report."""

import dataclasses
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from titanlite.config.load import load_config
from titanlite.config.schema import Config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.models import FAMILIES
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.choices import OPS, candidates, triton_obstacle
from titanlite.ops.devices import capability_of
from titanlite.ops.kernels import choose_kernels
from titanlite.ops.quantize import native_recipes
from titanlite.parallel.layout import Layout
from titanlite.parallel.shards import local
from titanlite.parallel.world import Place, World, process_group
from titanlite.train.device import determinism, device_name, synchronize
from titanlite.train.records import versions
from titanlite.train.step import forward_backward, train_step
from titanlite.train.trainee import build_trainee, compute_dtype

Check = Callable[[], str | None]
"""Returns what is wrong, or nothing."""

ROWS, SEQ_LEN = 2, 64
COMPILED_TOLERANCE = 0.1  # In bf16, fused kernels round in other places.


def doctor() -> int:
    """Returns 1 if any check fails on any rank."""
    place, config = Place.from_environment(), _job("gpt_oss")
    say = functools.partial(print, flush=True) if place.rank == 0 else lambda _: None
    failures = 0
    with determinism(config.debug), process_group(place, config.comm):
        world = World(Layout(shard=place.ranks), place.device)
        about = [f"{name} {version}" for name, version in versions().items()]
        if world.device.type == "cuda":
            about += [
                f"CUDA {torch.version.cuda}",
                "sm_{}{}".format(*torch.cuda.get_device_capability()),
            ]
        say(f"{place.ranks} x {device_name(world.device)}; {', '.join(about)}\n")
        say(
            f"| {'Check':<34} | Result | Seconds | Detail |\n|{'-' * 36}|--------|---------|--------|"
        )
        for name, check in _checks(world, compute_dtype(config, world.device)):
            start = time.perf_counter()
            result, detail = ("skip", check) if isinstance(check, str) else _run(check, world)
            failures += result == "FAIL"
            detail = " ".join(detail.replace("|", "/").split())
            say(f"| {name:<34} | {result:<6} | {time.perf_counter() - start:7.1f} | {detail} |")
    say(
        f"\n{failures} check(s) failed."
        if failures
        else "\nEvery check that could run here passed."
    )
    return int(failures > 0)


def _run(check: Check, world: World) -> tuple[str, str]:
    try:
        problem = check()
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error)[:200]}"
    problems = [f"rank {rank}: {why}" for rank, why in enumerate(world.gather(problem)) if why]
    return ("FAIL", problems[0]) if problems else ("ok", "")


def _checks(world: World, dtype: torch.dtype) -> Iterator[tuple[str, Check | str]]:
    """Each check, or the reason why it cannot run here."""
    device = world.device
    yield (
        "collectives",
        functools.partial(_collectives, world)
        if world.layout.ranks > 1
        else "run under torchrun for this",
    )
    for op in OPS:
        names = candidates(op, capability_of(device), dtype)
        for name in dict.fromkeys([*names, "matmul" if op == "attention" else "triton"]):
            change: dict[str, Any] = {op: name}
            kernels = dataclasses.replace(choose_kernels(device, dtype, None), **change)
            obstacle = triton_obstacle(device) if name == "triton" else None
            yield (
                f"{op}: {name}",
                obstacle or functools.partial(Checker(Sizes(), device, dtype).problem, op, kernels),
            )
    for recipe, grouped in itertools.product(("tensorwise", "rowwise", "mxfp8"), (False, True)):
        name = (
            f"{recipe} {'experts' if grouped else 'linear'}{', emulated' * (device.type == 'cpu')}"
        )
        runs = device.type == "cpu" or recipe in native_recipes(device, grouped)
        check: Check = functools.partial(
            Checker(Sizes(), device, dtype).quantized_problem, recipe, grouped
        )
        yield name, check if runs else "this card lacks it"
    for family in (name for name, family in FAMILIES.items() if "tiny" in family.flavors):
        yield f"repeats bit for bit: {family}", functools.partial(_repeats, _job(family), world)
        check = functools.partial(_never_waits, _job(family), world)
        yield f"no host wait: {family}", check if device.type == "cuda" else "needs a GPU"
    # Last, because compiling takes longer than all of the above.
    check = functools.partial(compiled_problem, "gpt_oss", world)
    yield "compiled equals eager: gpt_oss", check if device.type == "cuda" else "needs a GPU"


def _job(family: str, *flags: str) -> Config:
    return load_config(None, [f"--model.name={family}", "--debug.deterministic", *flags])


def _batch(world: World, step: int) -> Batch:
    rows = np.random.default_rng([step, world.rank]).integers(0, 256, (ROWS, SEQ_LEN + 1))
    total = ROWS * world.layout.data
    return Batch([to_microbatch(rows, None).to(world.device)], total, total * SEQ_LEN)


def _repeats(config: Config, world: World) -> str | None:
    runs = []
    for _ in range(2):
        trainee = build_trainee(config, world)
        runs.append([train_step(trainee, _batch(world, step), 1e-3, {}) for step in range(3)])
    for step, (first, second) in enumerate(zip(*runs, strict=True), 1):
        if first.skipped:
            return f"step {step}: {first.skipped}"
        if first.loss != second.loss or (first.checksums != second.checksums).any():
            names = np.array(first.names)[first.checksums != second.checksums]
            return f"step {step} differs, in {', '.join(names[-3:]) or 'the loss'}"
    return None


def _never_waits(config: Config, world: World) -> None:
    trainee, batch = build_trainee(config, world), _batch(world, 0)
    train_step(trainee, batch, 1e-3, {})  # The first step builds kernels, and may wait.
    synchronize(world.device)
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        forward_backward(trainee, batch, {"note": 0})
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compiled_problem(family: str, world: World) -> str | None:
    """Tokens are dealt to the experts in turn, so that no rounding can change a route."""
    gradients, layers = [], 1 + FAMILIES[family].flavors["tiny"].n_dense_layers
    for compiled in (True, False):
        flags = f"--model.args.n_layers={layers}", "--debug.moe_force_load_balance"
        trainee = build_trainee(_job(family, *flags, f"--compile.enable={compiled}"), world)
        forward_backward(trainee, _batch(world, 0), {})
        weights = trainee.optimizer.parameters.items()
        gradients.append({name: local(p.grad) for name, p in weights if p.grad is not None})
    for name, expected in gradients[1].items():
        gap, size = (gradients[0][name] - expected).norm().item(), expected.norm().item()
        if not gap <= COMPILED_TOLERANCE * size:
            return f"the gradient of {name} is off by {gap:.2g}, and its norm is {size:.2g}"
    return None


def _collectives(world: World) -> str | None:
    """Rank r starts with r * ranks + (0, 1, ...), so every result is known."""
    ranks, rank = world.layout.ranks, world.rank
    table = torch.arange(ranks * ranks, device=world.device, dtype=torch.float32).view(ranks, ranks)
    reduced, swapped = table[rank].clone(), table.new_empty(ranks)
    gathered, scattered = table.new_empty(ranks * ranks), table.new_empty(1)
    dist.all_reduce(reduced)
    dist.all_gather(list(gathered.chunk(ranks)), table[rank])
    dist.reduce_scatter(scattered, list(table[rank].chunk(ranks)))
    dist.all_to_all_single(swapped, table[rank])
    results = {
        "all-reduce": (reduced, table.sum(0)),
        "all-gather": (gathered, table.flatten()),
        "reduce-scatter": (scattered[0], table[:, rank].sum()),
        "all-to-all": (swapped, table[:, rank]),
    }
    return next(
        (f"{name} gave wrong values" for name, pair in results.items() if not torch.equal(*pair)),
        None,
    )
