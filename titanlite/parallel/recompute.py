"""Activation checkpointing: which tensors backward recomputes instead of keeping."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from titanlite.config.schema import ActivationCheckpoint
from titanlite.nn.attention import Attention
from titanlite.nn.decoder import Block, Decoder
from titanlite.nn.feed_forward import FeedForward
from titanlite.ops.flash import SDPA_OPS
from titanlite.ops.remake import kept
from titanlite.parallel.collectives import SCATTER_OP
from titanlite.parallel.exchange import SIZES_OP, TRANSFER_OPS

# Kept in every mode: a recomputed score can differ in its last bit, and so could the choice.
ROUTING = (torch.ops.titanlite.choose_experts.default, SIZES_OP)
# What "op" keeps too. A block that is not recomputed keeps little more than its matmuls' results,
# so keeping those would save nothing.
COSTLY = (*SDPA_OPS, torch.ops.titanlite.attention_forward.default, *TRANSFER_OPS, SCATTER_OP)


# Under torch.compile, every rank would be warned of in-place operators, whether or not there are any.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(
    lambda record: "context_fn is passed" not in record.getMessage()
)


def recomputed_layers(model: Decoder, config: ActivationCheckpoint) -> list[int]:
    """The layers that are recomputed in whole or in part."""
    option = config.selective_ac_option
    every = int(option) if config.mode == "selective" and option.isdecimal() else 1
    return [layer for layer in model.blocks if config.mode != "none" and (layer + 1) % every == 0]


def apply_recompute(model: Decoder, config: ActivationCheckpoint) -> None:
    option = config.selective_ac_option if config.mode == "selective" else None
    for layer in recomputed_layers(model, config):
        block = model.blocks[layer]
        unit = block.bulk if option == "experts" else block
        keep: tuple[Any, ...] = ROUTING if unit is block and block.sparse else ()
        if option == "op":
            keep = ROUTING + COSTLY
        unit.run = _recomputed(unit.run, keep)
        for module in unit.modules():
            if isinstance(module, Block | Attention | FeedForward):
                module.cheap = kept


def _policy(keep: tuple[Any, ...], _: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    # Context parallelism's all-to-all is repeated: latent attention's whole keys would be kept.
    swaps_heads = op in TRANSFER_OPS and args[0].dim() > 2
    if op in keep and not swaps_heads:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


@functools.cache  # One function for all blocks, so that they share their compiled code.
def _recomputed(inner: Callable[..., Any], keep: tuple[Any, ...]) -> Callable[..., Any]:
    contexts = functools.partial(
        create_selective_checkpoint_contexts, functools.partial(_policy, keep)
    )
    options: Any = {"context_fn": contexts} if keep else {}

    def run(*args: Any) -> Any:
        # Nothing in the model draws random numbers, so there is no generator state to restore.
        return checkpoint(inner, *args, use_reentrant=False, preserve_rng_state=False, **options)

    return run
