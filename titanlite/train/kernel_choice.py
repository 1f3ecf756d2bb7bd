"""Chooses each op's backend on the job's devices, and proves it against its reference.

A resumed run keeps its backends. A new one times those that could win, unless it is deterministic.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.config import ModelConfig
from titanlite.ops import backends
from titanlite.ops.attention.flash import CUDA_KERNELS
from titanlite.ops.backends import ATTENTION_OPS, Kernels, Target, needs_triton, triton_obstacle
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.invariance_checks import experts_problem, sums_problem
from titanlite.ops.quant.formats import HIGH, Precision, native_recipes
from titanlite.parallel.mesh import World
from titanlite.runtime.device import device_name
from titanlite.train.job import Job
from titanlite.train.kernel_timing import Times, fastest_first, measured_times
from titanlite.train.kernels import (
    in_order_of_preference,
    key_of,
    named_backend,
    ops_of,
    slow_delta_rule_warning,
)
from titanlite.transforms.quantize import recipes

log = logging.getLogger(__name__)

CHECKED_Z_COEFF = 0.05
"""A job's own is too small for a mistake to show."""
UNCHECKED = (("update", "torch"), ("delta_rule", "torch"))
"""These are the references of their ops."""
KEPT_OPS = (*ATTENTION_OPS, "delta_rule", "experts")
"""The other ops' backends follow from the config."""


def with_chosen_kernels(job: Job, world: World, earlier: Mapping[str, Any] | None = None) -> Job:
    """Give each op its best backend that passes the check on every rank.

    `earlier` is the `choice_record` of the run that is resumed.
    """
    config, model, target, kernels = job.config, job.model, job.target, job.kernels
    problem = functools.partial(_problem, job, world.device)
    kept = _kept_choices(earlier, world) if target.is_gpu else {}
    times: dict[str, Times] = {}
    for op in ops_of(model):
        named = named_backend(op, config)
        if needs_triton(op, named) and (obstacle := triton_obstacle(world.device)):
            raise UserError(
                f'kernels.{key_of(op)} = "{named}" cannot be used: {obstacle}. Set it to "auto".'
            )
        names, rivals = _on_every_rank(op, job, world)
        if op == "masked_attention" and "attention" in times and kernels.attention in CUDA_KERNELS:
            # A process has one release behind PyTorch's operators, and switching them is slow.
            rivals = [
                name for name in rivals if name == kernels.attention or name not in CUDA_KERNELS
            ]
        if named == "auto" and kept.get(op) in names:
            names.sort(key=lambda name: name != kept[op])
        elif named == "auto" and len(rivals) > 1 and not config.debug.deterministic:
            times[op] = measured_times(op, rivals, job, world)
            names = fastest_first(names, times[op])
        kernels = _first_that_passes(op, list(_attempts(op, names, kernels)), problem, job, world)
        if kept.get(op, chosen := getattr(kernels, op)) != chosen:
            log.warning(
                f"This run used {kept[op]} for {op}, and goes on with {chosen}. Its results will "
                "differ in their last bits."
            )
    _check_formats(job, world, kernels.experts)
    if target.is_gpu:
        _warn_of_slow_kernels(kernels, config, model, target)
    if job.keeps and kernels.experts == "grouped_mm" != job.kernels.experts:
        log.warning("grouped_mm needs more than was planned, so less is kept between microbatches.")
        job = job.keeping(())
    return dataclasses.replace(job, kernels=kernels, kernel_times=times)


def choice_record(job: Job, world: World) -> dict[str, Any]:
    """Return what a checkpoint says of the choice."""
    chosen = {op: getattr(job.kernels, op) for op in ops_of(job.model) if op in KEPT_OPS}
    return {"device": _first_device(world), "backends": chosen}


def _first_device(world: World) -> str:
    return world.gather(device_name(world.device))[0]


def _kept_choices(earlier: Mapping[str, Any] | None, world: World) -> dict[str, str]:
    if earlier is None:
        return {}
    if not earlier:
        log.warning("The checkpoint does not say which kernels it ran on, so they are chosen anew.")
        return {}
    if earlier["device"] != _first_device(world):
        log.warning("This run chose its kernels on %s, so it chooses again.", earlier["device"])
        return {}
    return earlier["backends"]


def _on_every_rank(op: str, job: Job, world: World) -> tuple[list[str], list[str]]:
    """Return the backends that all ranks have, best first, and those of them worth timing."""
    mine = in_order_of_preference(
        op, job.config, job.model, job.target, job.layout, job.accumulates
    )
    rivals = [
        name
        for name in mine
        if job.target.is_gpu
        and backends.backend(op, name).could_win(job.target)
        and not (needs_triton(op, name) and triton_obstacle(world.device))
    ]
    of_ranks = world.gather((mine, rivals))
    names = []
    for name in dict.fromkeys(name for theirs, _ in of_ranks for name in theirs):
        if lacking := [rank for rank, (theirs, _) in enumerate(of_ranks) if name not in theirs]:
            log.warning("Rank %d has no %s for %s, so no rank uses it.", lacking[0], name, op)
        else:
            names.append(name)
    return names, [name for name in names if all(name in theirs for _, theirs in of_ranks)]


def _sizes(job: Job) -> Sizes:
    model, linear, share = job.model, job.model.linear_sizes, job.layout.sequence
    return Sizes(
        z_coeff=CHECKED_Z_COEFF if job.config.training.z_loss_coeff else 0.0,
        dim=model.dim,
        hidden=model.moe_inter_dim,
        limit=model.swiglu_limit,
        biases=model.moe_bias,
        vocab_size=model.vocab_size,
        qk_width=model.qk_width,
        v_width=model.v_width,
        v_stride=model.v_stride,
        linear_heads=(linear.key_heads // share, linear.value_heads // share),
        linear_widths=(linear.key_dim, linear.value_dim),
        linear_tokens=min(job.seq_len, 2048),
        experts=model.num_experts,
        choice=(model.top_k, model.num_expert_groups, model.num_limited_groups, model.group_top),
    )


def _attempts(op: str, names: list[str], kernels: Kernels) -> Iterator[tuple[str, Kernels]]:
    """Yield what to try in turn, by name. PyTorch's kernels are tried compiled, and then eagerly."""
    for name in names:
        attempt = kernels.using(op, name)
        if backends.backend(op, name).can_compile and getattr(kernels, f"{op}_compiler"):
            yield f"compiled {name}", attempt
            attempt = attempt.compiling(op, "")
        yield name, attempt


def _problem(job: Job, device: torch.device, op: str, kernels: Kernels) -> str | None:
    config, checker = job.config, Checker(_sizes(job), device, job.target.dtype)
    recipe = recipes(config.model.converters, config.quantize).experts
    is_native = job.target.dtype == torch.bfloat16 and not config.quantize.emulate
    quantises = (op, kernels.experts) == ("experts", "grouped_triton") and is_native
    quantises = quantises and recipe in native_recipes(device, grouped=True)
    problem = checker.problem(op, kernels)
    if quantises:
        problem = problem or checker.quantized_problem(recipe, True, kernels.experts)
    if problem or not config.debug.layout_invariant:
        return problem
    if op == "update":
        return sums_problem(device, job.target.dtype, kernels.update)
    if op == "experts":
        fits = math.gcd(job.model.dim, job.model.moe_inter_dim) % Precision(recipe).multiple == 0
        return experts_problem(checker, kernels, Precision(recipe) if quantises and fits else HIGH)
    return None


def _first_that_passes(
    op: str,
    attempts: list[tuple[str, Kernels]],
    problem: Callable[[str, Kernels], str | None],
    job: Job,
    world: World,
) -> Kernels:
    for index, (name, kernels) in enumerate(attempts):
        # On a CPU, PyTorch's paths are the very ones that the tests run.
        is_pytorch_on_cpu = world.device.type != "cuda" and not needs_triton(op, name)
        if is_pytorch_on_cpu or name == "reference" or (op, name) in UNCHECKED:
            return kernels
        obstacle = triton_obstacle(world.device) if needs_triton(op, name) else None
        # Every rank hears of every failure, so that all of them fall back together.
        problems = world.gather(obstacle or problem(op, kernels))
        if not any(problems):
            return kernels
        rank = next(rank for rank, found in enumerate(problems) if found)
        failure = f"The {name} kernel for {op} fails on rank {rank}: {problems[rank]}."
        if index + 1 < len(attempts):
            following, _ = attempts[index + 1]
            log.warning("%s All ranks fall back to %s, which may be slower.", failure, following)
    reference = backends.reference_of(op)
    remedy = f'kernels.{key_of(op)} = "{reference}" goes on with plain PyTorch, many times slower.'
    if op == "experts" and all(name != "triton" for name, _ in attempts):
        remedy = "There are others if lora.targets and model.converters leave the experts out."
    elif op == "experts" and job.config.debug.layout_invariant:
        remedy = f"Without debug.layout_invariant, {remedy}"
    raise UserError(
        f"{failure}\nThis job has no other fast one. Please report `titanlite doctor`'s table. "
        f"{remedy}"
    )


def _warn_of_slow_kernels(
    kernels: Kernels, config: Config, model: ModelConfig, target: Target
) -> None:
    if kernels.attention == "matmul" and config.kernels.attention == "auto":
        log.warning("Flash attention has no float32, so attention runs as plain matmuls, slowly.")
    if warning := slow_delta_rule_warning(config, model, target):
        log.warning("%s", warning)
    is_grouped = kernels.experts in ("grouped_triton", "grouped_mm")
    if model.moe_layers and is_grouped and not target.has_native_grouped_mm:
        log.warning(
            "The experts use grouped_mm, which waits for the host on this card and in this dtype. "
            'kernels.experts = "triton" does not, but it has no LoRA and no 8-bit experts.'
        )


def _check_formats(job: Job, world: World, backend: str) -> None:
    """An 8-bit format has no fallback: emulating it would only be slower than bf16."""
    config, target = job.config, job.target
    if not target.is_gpu or config.quantize.emulate:
        return
    remedy = "Change model.converters, or set quantize.emulate = true for the numerics without the speed."

    def check(recipe: str, grouped: bool) -> None:
        what = "experts" if grouped else "linear layers"
        supported = native_recipes(world.device, grouped)
        if recipe not in supported:
            raise UserError(
                f"{device_name(world.device)} has no {recipe} for {what}. It supports "
                f"{', '.join([*supported, 'bfloat16'])}. {remedy}"
            )
        if config.training.mixed_precision_param != "bfloat16":
            raise UserError(f'{recipe} needs training.mixed_precision_param = "bfloat16". {remedy}')
        if grouped and backend == "grouped_triton":  # It was checked as it was chosen.
            return
        checker = Checker(_sizes(job), world.device, target.dtype)
        if why := checker.quantized_problem(recipe, grouped, backend):
            raise UserError(f"{recipe} for {what} fails its check on this card: {why}. {remedy}")

    linear, experts = recipes(config.model.converters, config.quantize)
    for recipe, grouped in ((linear, False), (experts, True)):
        if recipe:
            world.on_each(functools.partial(check, recipe, grouped))
