"""The backends that a job could use for each op, in order of preference. It needs no card."""

import dataclasses

from titanlite import plugins
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.nn.block import mixer_class
from titanlite.nn.block_config import block_configs
from titanlite.nn.config import ModelConfig
from titanlite.ops import backends
from titanlite.ops.attention.causal import has_widths
from titanlite.ops.backends import ATTENTION_OPS, Kernels, Target
from titanlite.ops.delta_rule import fla
from titanlite.parallel.layout import Layout
from titanlite.transforms.lora import adapts_experts
from titanlite.transforms.quantize import recipes

ATTENTION_NEEDS = {
    "cudnn": "bfloat16 on a Hopper or Blackwell data-centre card",
    "flash": "bfloat16 on a GPU",
    "flash3": "bfloat16 on a Hopper card, and the package flash-attn-3",
    "flash4": "bfloat16 on a Hopper or Blackwell data-centre card, and the package flash-attn-4",
}


def ops_of(model: ModelConfig) -> list[str]:
    mixers = [(mixer_class(block.mixer).op, block.mixer.window) for block in block_configs(model)]
    is_masked = [model.mask_documents or window > 0 for op, window in mixers if op == "attention"]
    is_used = {
        "attention": not all(is_masked),
        "masked_attention": any(is_masked),
        "delta_rule": any(op == "delta_rule" for op, _ in mixers),
        "experts": bool(model.moe_layers),
    }
    return [op for op in backends.OPS if is_used.get(op, True)]


def key_of(op: str) -> str:
    """Return the op's key under [kernels]."""
    return "attention" if op in ATTENTION_OPS else op


def named_backend(op: str, config: Config) -> str:
    """Return what the config asks for. cuDNN takes no mask, so it leaves masked layers open."""
    named = getattr(config.kernels, key_of(op))
    return "auto" if (op, named) == ("masked_attention", "cudnn") else named


def preferred_kernels(
    config: Config, model: ModelConfig, target: Target, layout: Layout, accumulates: bool
) -> Kernels:
    """Return what a job runs on `target` if every check passes."""
    compiled = config.compile.components if config.compile.enable else []
    kernels = dataclasses.replace(
        backends.plain_kernels(target, config.training.workspace_mib),
        experts_compiler=config.compile.backend if "model" in compiled else "",
        loss_compiler=config.compile.backend if "loss" in compiled else "",
    )
    for op in ops_of(model):
        names = in_order_of_preference(op, config, model, target, layout, accumulates)
        kernels = kernels.using(op, names[0])
    return kernels


def compiled_parts(config: Config, kernels: Kernels) -> list[str]:
    """Return those of `compile.components` that are in effect."""
    in_effect = {
        "model": config.compile.enable and "model" in config.compile.components,
        "loss": backends.backend("loss", kernels.loss).can_compile and kernels.loss_compiler,
    }
    return [part for part, is_compiled in in_effect.items() if is_compiled]


def in_order_of_preference(
    op: str, config: Config, model: ModelConfig, target: Target, layout: Layout, accumulates: bool
) -> list[str]:
    names, named = backends.candidates(op, target), named_backend(op, config)
    if op in ATTENTION_OPS:
        _check_named_attention(config, model, target)
        names = [name for name in names if has_widths(name, model.qk_width, model.v_width)]
    if named == "fla" and (obstacle := why_not_fla(config, target)):
        raise UserError(
            f'kernels.delta_rule = "fla" names flash-linear-attention, but {obstacle}. "auto" goes on without it.'
        )
    if config.debug.deterministic:
        names = [name for name in names if backends.backend(op, name).is_deterministic]
        # Its results then depend neither on what else is installed nor on a table of tiles.
        names.sort(key=lambda name: name != "flash")
    is_quantised = recipes(config.model.converters, config.quantize).experts
    if op == "experts" and (is_quantised or adapts_experts(config.lora, model)):
        names = [name for name in names if backends.backend(op, name).has_lora_and_8_bits]
        if named not in ("auto", *names):
            raise UserError(
                f'kernels.experts = "{named}" has no LoRA and no 8-bit experts. Set it to "auto".'
            )
    rounds_moments = config.optimizer.moment_dtype == "bfloat16"
    why = why_gradients_are_wide(config, target, layout, accumulates) if op == "update" else None
    if why and not rounds_moments:
        names = ["torch"]
        if named == "triton":
            raise UserError(f'kernels.update = "triton" would do nothing: {why}. Set it to "auto".')
    if op == "loss" and config.compile.enable and "loss" in config.compile.components:
        names.sort(key=lambda name: not backends.backend(op, name).can_compile)
    return names if named == "auto" else list(dict.fromkeys([named, *names]))


def _check_named_attention(config: Config, model: ModelConfig, target: Target) -> None:
    named, widths = config.kernels.attention, (model.qk_width, model.v_width)
    if named in ATTENTION_NEEDS and named not in backends.candidates("attention", target):
        problem = f"needs {ATTENTION_NEEDS[named]}"
    elif not has_widths(named, *widths):
        problem = "has no kernel for keys of width {} with values of width {}".format(*widths)
    elif named == "cudnn" and config.debug.deterministic:
        problem = "adds in no fixed order, and debug.deterministic is set"
    elif named == "cudnn" and "attention" not in ops_of(model):
        problem = "takes no window and no documents, and every layer has one of them"
    else:
        return
    raise UserError(f'kernels.attention = "{named}" {problem}. Set it to "auto".')


def why_not_fla(config: Config, target: Target) -> str | None:
    if not target.has_flash_attention:
        return "those kernels need bfloat16 on a GPU"
    if config.debug.deterministic:
        return "those kernels are tuned by timing, and debug.deterministic is set"
    return fla.obstacle(target.capability)


def slow_delta_rule_warning(config: Config, model: ModelConfig, target: Target) -> str | None:
    """Say why a GPU job's Gated DeltaNet falls to PyTorch, and what that costs."""
    is_open = (
        target.is_gpu and config.kernels.delta_rule == "auto" and "delta_rule" in ops_of(model)
    )
    if not (is_open and (obstacle := why_not_fla(config, target))):
        return None
    return (
        "Gated DeltaNet runs as plain PyTorch, at nearly three times the launches and twice the "
        "memory traffic in a step of Qwen3.5. flash-linear-attention would spare that, but "
        f"{obstacle}."
    )


def why_gradients_are_wide(
    config: Config, target: Target, layout: Layout, accumulates: bool
) -> str | None:
    """Say why no gradient reaches Triton's kernels in 16 bits, if none does."""
    training = config.training
    if config.debug.layout_invariant:  # The exact sums take each microbatch's as it is.
        return None
    if target.dtype.itemsize != 2 or training.dtype != "float32":
        return "the job does not compute in bfloat16 with float32 weights"
    if layout.expert != layout.ranks or (training.enable_cpu_offload and target.is_gpu):
        return "FSDP holds every weight"
    if accumulates:
        return "the gradients of several microbatches add up in float32"
    if config.optimizer.name in plugins.OPTIMIZERS or training.callbacks:
        return "plug-ins are given float32 gradients"
    if config.optimizer.implementation != "fused":
        return "optimizer.implementation names one of PyTorch's kernels"
    return None
