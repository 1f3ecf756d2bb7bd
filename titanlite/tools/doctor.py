"""`titanlite doctor`: checks this machine's fast paths, and prints a table for a bug report."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist

from titanlite.config.load import load_config
from titanlite.config.schema import Config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.metrics.records import versions
from titanlite.models import FAMILIES
from titanlite.ops.backends import (
    ATTENTION_OPS,
    BACKENDS,
    OPS,
    Target,
    candidates,
    pytorch_kernels,
    triton_obstacle,
)
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.delta_rule import fla
from titanlite.ops.devices import capability_of
from titanlite.ops.quant.formats import native_recipes
from titanlite.parallel.layout import Layout
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.runtime.device import determinism, device_name, synchronize
from titanlite.runtime.process_group import RankInfo, process_group
from titanlite.tools.doctor_invariance import invariance_checks
from titanlite.train.job import resolve_job
from titanlite.train.state import TrainState, build_state
from titanlite.train.step import forward_backward, train_step

Check = Callable[[], str | None]
"""A function that returns what is wrong, or None."""

ROWS, SEQ_LEN = 2, 64
COMPILED_TOLERANCE = 0.1  # In bf16, fused kernels round in other places.


def doctor() -> int:
    """Run every check and print the table. Return 1 if any check fails on any rank."""
    rank_info, config = RankInfo.from_environment(), _config("gpt_oss")
    say = functools.partial(print, flush=True) if rank_info.rank == 0 else lambda _: None
    failures = 0
    with determinism(config.debug), process_group(rank_info, config.comm):
        world = World(Layout(shard=rank_info.ranks), rank_info.device)
        about = [f"{name} {version}" for name, version in versions().items()]
        if world.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability()
            about += [f"CUDA {torch.version.cuda}", f"sm_{major}{minor}"]
        say(f"{rank_info.ranks} x {device_name(world.device)}; {', '.join(about)}\n")
        header = f"| {'Check':<34} | Result | Seconds | Detail |"
        say(f"{header}\n|{'-' * 36}|--------|---------|--------|")
        target = resolve_job(config, rank_info.ranks, capability_of(world.device)).target
        for name, check in _checks(world, target):
            start = time.perf_counter()
            result, detail = ("skip", check) if isinstance(check, str) else _run(check, world)
            if result == "FAIL":
                failures += 1
            detail = " ".join(detail.replace("|", "/").split())
            say(f"| {name:<34} | {result:<6} | {time.perf_counter() - start:7.1f} | {detail} |")
    if failures:
        say(f"\n{failures} check(s) failed.")
        return 1
    say("\nEvery check that could run here passed.")
    return 0


def _run(check: Check, world: World) -> tuple[str, str]:
    try:
        problem = check()
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error)[:200]}"
    problems = [f"rank {rank}: {why}" for rank, why in enumerate(world.gather(problem)) if why]
    return ("FAIL", problems[0]) if problems else ("ok", "")


def _checks(world: World, target: Target) -> Iterator[tuple[str, Check | str]]:
    """Yield each check, or the reason why it cannot run here."""
    device, dtype = world.device, target.dtype
    check: Check = functools.partial(_collectives, world)
    yield "collectives", check if world.layout.ranks > 1 else "run under torchrun for this"
    for op in OPS:
        of_triton = [each.name for each in BACKENDS if each.op == op and each.needs_triton]
        plain = ["matmul"] if op in ATTENTION_OPS else []
        for name in dict.fromkeys([*candidates(op, target), *of_triton, *plain]):
            kernels = pytorch_kernels(device, dtype).using(op, name)
            obstacle = triton_obstacle(device) if name in of_triton else None
            if name == "fla":
                continue
            if obstacle:
                yield f"{op}: {name}", obstacle
            else:
                checker = Checker(Sizes(), device, dtype)
                yield f"{op}: {name}", functools.partial(checker.problem, op, kernels)
    experts = "grouped_triton" if target.is_gpu and not triton_obstacle(device) else "grouped_mm"
    for recipe, grouped in itertools.product(("tensorwise", "rowwise", "mxfp8"), (False, True)):
        name = f"{recipe} experts" if grouped else f"{recipe} linear"
        if not target.is_gpu:
            name += ", emulated"
        runs = device.type == "cpu" or recipe in native_recipes(device, grouped)
        checker = Checker(Sizes(), device, dtype)
        check = functools.partial(checker.quantized_problem, recipe, grouped, experts)
        yield name, check if runs else "this card lacks it"
    for family in (name for name, family in FAMILIES.items() if "tiny" in family.flavors):
        yield f"repeats bit for bit: {family}", functools.partial(_repeats, _config(family), world)
        check = functools.partial(_never_waits, _config(family), world)
        yield f"no host wait: {family}", check if device.type == "cuda" else "needs a GPU"
    yield from invariance_checks(world)
    # These come last, because compiling and tuning take longer than all of the above.
    check = functools.partial(compiled_problem, "gpt_oss", world)
    yield "compiled equals eager: gpt_oss", check if device.type == "cuda" else "needs a GPU"
    kernels = pytorch_kernels(device, dtype).using("delta_rule", "fla")
    check = functools.partial(Checker(Sizes(), device, dtype).problem, "delta_rule", kernels)
    why_not = fla.obstacle(target.capability) if target.has_flash_attention else "needs a GPU"
    yield "delta_rule: fla", why_not or check


def _config(family: str, *flags: str) -> Config:
    batch = f"--training.local_batch_size={ROWS}", "--training.global_batch_size=-1"
    return load_config(None, [f"--model.name={family}", "--debug.deterministic", *batch, *flags])


def _state(config: Config, world: World) -> TrainState:
    return build_state(resolve_job(config, world.layout.ranks, capability_of(world.device)), world)


def _batch(world: World, step: int) -> Batch:
    rows = np.random.default_rng([step, world.rank]).integers(0, 256, (ROWS, SEQ_LEN + 1))
    total = ROWS * world.layout.data
    return Batch([to_microbatch(rows, None).to(world.device)], total, total * SEQ_LEN, step)


def _repeats(config: Config, world: World) -> str | None:
    runs = []
    for _ in range(2):
        state = _state(config, world)
        runs.append([train_step(state, _batch(world, step), 1e-3, {}) for step in range(3)])
    for step, (first, second) in enumerate(zip(*runs, strict=True), 1):
        if first.skipped:
            return f"step {step}: {first.skipped}"
        if first.loss != second.loss or (first.checksums != second.checksums).any():
            names = np.array(first.names)[first.checksums != second.checksums]
            return f"step {step} differs, in {', '.join(names[-3:]) or 'the loss'}"
    return None


def _never_waits(config: Config, world: World) -> None:
    state, batch = _state(config, world), _batch(world, 0)
    train_step(state, batch, 1e-3, {})  # The first step builds kernels, and may wait.
    synchronize(world.device)
    with warnings.catch_warnings(action="ignore"):  # It warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        forward_backward(state, batch, {"note": 0})
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compiled_problem(family: str, world: World) -> str | None:
    """Compare compiled gradients with eager ones.

    Tokens are dealt to the experts in turn, so that no rounding can change a route.
    """
    gradients, layers = [], 1 + FAMILIES[family].flavors["tiny"].n_dense_layers
    for compiled in (True, False):
        flags = f"--model.args.n_layers={layers}", "--debug.moe_force_load_balance"
        state = _state(_config(family, *flags, f"--compile.enable={compiled}"), world)
        forward_backward(state, _batch(world, 0), {})
        weights = state.optimizer.parameters.items()
        gradients.append({name: local(p.grad) for name, p in weights if p.grad is not None})
    compiled_gradients, eager_gradients = gradients
    for name, expected in eager_gradients.items():
        gap, size = (compiled_gradients[name] - expected).norm().item(), expected.norm().item()
        if not gap <= COMPILED_TOLERANCE * size:
            return f"the gradient of {name} is off by {gap:.2g}, and its norm is {size:.2g}"
    return None


def _collectives(world: World) -> str | None:
    """Check each collective. Rank r gives r * ranks + (0, 1, ...), so every result is known."""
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
    for name, (actual, expected) in results.items():
        if not torch.equal(actual, expected):
            return f"{name} gave wrong values"
    return None
