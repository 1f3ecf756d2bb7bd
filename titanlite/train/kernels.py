"""Chooses each op's backend, and on a GPU proves it against its reference before step 1."""

import functools
import logging
from collections.abc import Callable, Iterator

from titanlite import plugins
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.config import ModelConfig
from titanlite.ops import backends
from titanlite.ops.attention import cudnn
from titanlite.ops.backends import Kernels, Target, needs_triton, triton_obstacle
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.quant.formats import native_recipes
from titanlite.parallel.layout import Layout, plan_batching
from titanlite.parallel.mesh import World
from titanlite.runtime.device import device_name
from titanlite.transforms.lora import adapts_experts
from titanlite.transforms.quantize import recipes

log = logging.getLogger(__name__)


def ops_of(model: ModelConfig) -> list[str]:
    return [op for op in backends.OPS if op != "experts" or model.moe_layers]


def preferred_kernels(
    config: Config, model: ModelConfig, target: Target, layout: Layout
) -> Kernels:
    """Return what a job runs on `target` if every check passes."""
    compiled = config.compile.components if config.compile.enable else []
    kernels = Kernels(
        workspace=backends.workspace_bytes(target, config.training.workspace_mib),
        attention="",
        experts_compiler=config.compile.backend if "model" in compiled else "",
        loss_compiler=config.compile.backend if "loss" in compiled else "",
    )
    for op in ops_of(model):
        kernels = kernels.using(op, _in_order_of_preference(op, config, model, target, layout)[0])
    return kernels


def checked_kernels(config: Config, model: ModelConfig, target: Target, world: World) -> Kernels:
    """Return, for each op, the first backend that passes its check on every rank."""
    kernels = preferred_kernels(config, model, target, world.layout)
    sizes = Sizes(
        dim=model.dim,
        hidden=model.moe_inter_dim,
        limit=model.swiglu_limit,
        biases=model.moe_bias,
        vocab_size=model.vocab_size,
        qk_width=model.qk_width,
        v_width=model.v_width,
    )
    checker = functools.partial(Checker, sizes, world.device, target.dtype)
    for op in ops_of(model):
        named = getattr(config.kernels, op)
        if needs_triton(op, named) and (obstacle := triton_obstacle(world.device)):
            raise UserError(
                f'kernels.{op} = "{named}" cannot be used: {obstacle}. Set it to "auto".'
            )
        names = _in_order_of_preference(op, config, model, target, world.layout)
        kernels = _first_that_passes(op, list(_attempts(op, names, kernels)), checker, world)
    _check_formats(config, world, target, kernels.experts)
    if target.is_gpu:
        _warn_of_slow_kernels(kernels, config, model, target)
    return kernels


def compiled_parts(config: Config, kernels: Kernels) -> list[str]:
    """Return those of `compile.components` that are in effect."""
    in_effect = {
        "model": config.compile.enable and "model" in config.compile.components,
        "loss": backends.backend("loss", kernels.loss).can_compile and kernels.loss_compiler,
    }
    return [part for part, is_compiled in in_effect.items() if is_compiled]


def _in_order_of_preference(
    op: str, config: Config, model: ModelConfig, target: Target, layout: Layout
) -> list[str]:
    names, named = backends.candidates(op, target), getattr(config.kernels, op)
    if named == "flash" and named not in names:
        raise UserError('kernels.attention = "flash" needs bfloat16 on a GPU. Set it to "auto".')
    if config.debug.deterministic:
        names = [name for name in names if backends.backend(op, name).is_deterministic]
    if model.mask_documents or not cudnn.has_widths(model.qk_width, model.v_width):
        names = [name for name in names if name != "cudnn"]  # It would run in no layer.
    is_quantised = recipes(config.model.converters, config.quantize).experts
    if op == "experts" and (is_quantised or adapts_experts(config.lora, model)):
        names = [name for name in names if backends.backend(op, name).has_lora_and_8_bits]
        if named not in ("auto", *names):
            raise UserError(
                f'kernels.experts = "{named}" has no LoRA and no 8-bit experts. Set it to "auto".'
            )
    if op == "update" and (why := _why_gradients_are_wide(config, target, layout)):
        names = ["torch"]
        if named == "triton":
            raise UserError(f'kernels.update = "triton" would do nothing: {why}. Set it to "auto".')
    if op == "loss" and config.compile.enable and "loss" in config.compile.components:
        names.sort(key=lambda name: not backends.backend(op, name).can_compile)
    return names if named == "auto" else list(dict.fromkeys([named, *names]))


def _why_gradients_are_wide(config: Config, target: Target, layout: Layout) -> str | None:
    """Say why no gradient reaches the update in 16 bits, if none does."""
    training = config.training
    if target.dtype.itemsize != 2 or training.dtype != "float32":
        return "the job does not compute in bfloat16 with float32 weights"
    if layout.expert != layout.ranks or (training.enable_cpu_offload and target.is_gpu):
        return "FSDP holds every weight"
    if plan_batching(config, layout).accumulation > 1:
        return "the gradients of several microbatches add up in float32"
    if config.optimizer.name in plugins.OPTIMIZERS or training.callbacks:
        return "plug-ins are given float32 gradients"
    if config.optimizer.implementation != "fused":
        return "optimizer.implementation names one of PyTorch's kernels"
    return None


def _attempts(op: str, names: list[str], kernels: Kernels) -> Iterator[tuple[str, Kernels]]:
    """Yield what to try in turn, by name. PyTorch's kernels are tried compiled, and then eagerly."""
    for name in names:
        attempt = kernels.using(op, name)
        if backends.backend(op, name).can_compile and getattr(kernels, f"{op}_compiler"):
            yield f"compiled {name}", attempt
            attempt = attempt.compiling(op, "")
        yield name, attempt


def _first_that_passes(
    op: str, attempts: list[tuple[str, Kernels]], checker: Callable[[], Checker], world: World
) -> Kernels:
    for index, (name, kernels) in enumerate(attempts):
        # On a CPU, PyTorch's paths are the very ones that the tests run.
        is_pytorch_on_cpu = world.device.type != "cuda" and not needs_triton(op, name)
        if is_pytorch_on_cpu or name == "reference" or (op, name) == ("update", "torch"):
            return kernels
        obstacle = triton_obstacle(world.device) if needs_triton(op, name) else None
        # Every rank hears of every failure, so that all of them fall back together.
        problems = world.gather(obstacle or checker().problem(op, kernels))
        if not any(problems):
            return kernels
        rank = next(rank for rank, problem in enumerate(problems) if problem)
        failure = f"The {name} kernel for {op} fails on rank {rank}: {problems[rank]}."
        if index + 1 < len(attempts):
            following, _ = attempts[index + 1]
            log.warning("%s All ranks fall back to %s, which may be slower.", failure, following)
    reference = backends.reference_of(op)
    remedy = f'kernels.{op} = "{reference}" goes on with plain PyTorch, many times slower.'
    if op == "experts" and all(name != "triton" for name, _ in attempts):
        remedy = "There are others if lora.targets and model.converters leave the experts out."
    raise UserError(
        f"{failure}\nThis job has no other fast one. Please report `titanlite doctor`'s table. "
        f"{remedy}"
    )


def _warn_of_slow_kernels(
    kernels: Kernels, config: Config, model: ModelConfig, target: Target
) -> None:
    if kernels.attention == "matmul" and config.kernels.attention == "auto":
        log.warning("Flash attention has no float32, so attention runs as plain matmuls, slowly.")
    is_grouped = kernels.experts in ("grouped_triton", "grouped_mm")
    if model.moe_layers and is_grouped and not target.has_native_grouped_mm:
        log.warning(
            "The experts use grouped_mm, which waits for the host on this card and in this dtype. "
            'kernels.experts = "triton" does not, but it has no LoRA and no 8-bit experts.'
        )


def _check_formats(config: Config, world: World, target: Target, backend: str) -> None:
    """An 8-bit format has no fallback: emulating it would only be slower than bf16."""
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
        checker = Checker(Sizes(), world.device, target.dtype)
        if why := checker.quantized_problem(recipe, grouped, backend):
            raise UserError(f"{recipe} for {what} fails its check on this card: {why}. {remedy}")

    linear, experts = recipes(config.model.converters, config.quantize)
    for recipe, grouped in ((linear, False), (experts, True)):
        if recipe:
            world.on_each(functools.partial(check, recipe, grouped))
