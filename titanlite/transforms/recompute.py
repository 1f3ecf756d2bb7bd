"""Activation checkpointing: which tensors backward recomputes instead of keeping."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from titanlite import torch_private
from titanlite.config.schema import ActivationCheckpoint
from titanlite.nn.block import Block
from titanlite.nn.context import ForwardContext, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.ops.devices import is_recording_graph
from titanlite.transforms.remake import remake_cheap_tensors
from titanlite.transforms.wrap import wrap

Keeps = Callable[[Any, tuple[Any, ...]], bool]
"""Whether the result of an operator, given its arguments, is kept instead of recomputed."""


def main_ffn(block: Block) -> nn.Module:
    """Return the routed experts or the dense feed-forward: most of the block's weights."""
    return block.moe.experts if block.is_moe else block.feed_forward


def is_recomputed(layer: int, config: ActivationCheckpoint) -> bool:
    """Whether the layer is recomputed in whole or in part."""
    option = config.selective_ac_option
    every = int(option) if config.mode == "selective" and option.isdecimal() else 1
    return config.mode != "none" and (layer + 1) % every == 0


def is_recomputed_whole(layer: int, config: ActivationCheckpoint) -> bool:
    in_part = config.mode == "selective" and not config.selective_ac_option.isdecimal()
    return is_recomputed(layer, config) and not in_part


def apply_recompute(
    model: Decoder, config: ActivationCheckpoint, is_routing: Keeps, is_transfer: Keeps
) -> None:
    """The last two tell which of the collectives decide the routing, and which move activations."""
    torch_private.silence_checkpoint_policy_warning()
    option = config.selective_ac_option if config.mode == "selective" else None
    # The routing is kept in every mode: a recomputed score can differ in its last bit, and so
    # could the choice. Keeping matmuls' results too would save nothing, since a block that is not
    # recomputed keeps little else.
    routing = (_chooses_experts, is_routing)
    for layer, block in model.blocks.items():
        if not is_recomputed(layer, config):
            remake_cheap_tensors(block)
        elif option == "experts":
            wrap(main_ffn(block), _recomputer(()))
            remake_cheap_tensors(block, recomputed=main_ffn(block))
        elif option == "op":
            wrap(block, _recomputer((*routing, _is_attention, is_transfer)))
        else:
            wrap(block, _recomputer(routing if block.is_moe else ()))


def _chooses_experts(op: Any, args: tuple[Any, ...]) -> bool:
    """A plug-in's router may choose with `topk`."""
    return op in (torch.ops.titanlite.choose_experts.default, torch.ops.aten.topk.default)


def _is_attention(op: Any, args: tuple[Any, ...]) -> bool:
    if op not in torch_private.SDPA_OPS:
        ours = torch.ops.titanlite
        return op in (ours.attention_forward.default, ours.delta_rule_forward.default)
    # With dropout it must run again, or later operators would draw other numbers than in forward.
    names = (argument.name for argument in torch_private.schema_of(op).arguments)
    return not dict(zip(names, args, strict=False)).get("dropout_p")


def _policy(keeps: tuple[Keeps, ...], _: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    is_kept = any(keep(op, args) for keep in keeps)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


@functools.cache  # Blocks share their compiled code only if they share this function.
def _recomputer(keeps: tuple[Keeps, ...]) -> Callable[..., Tensor]:
    policy = functools.partial(_policy, keeps)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    selective: Any = {"context_fn": contexts} if keeps else {}

    def recomputed(forward: Callable[..., Tensor], *args: Any) -> Tensor:
        # A graph cannot read the generator, and a model that draws from it is given none.
        options = {**selective, "preserve_rng_state": not is_recording_graph()}
        if not isinstance(context := args[-1], ForwardContext):
            return checkpoint(forward, *args, use_reentrant=False, **options)
        out, losses, stats = checkpoint(_isolated, forward, *args, use_reentrant=False, **options)
        context.outputs.add(losses, stats)
        return out

    return recomputed


def _isolated(forward: Callable[..., Tensor], x: Tensor, context: ForwardContext) -> Any:
    """Return the named losses and statistics with the result, so that a second run adds none."""
    outputs = Outputs()
    out = forward(x, dataclasses.replace(context, outputs=outputs))
    return out, outputs.losses, outputs.stats
