"""Activation checkpointing: which tensors backward recomputes instead of keeping."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from titanlite.config.schema import ActivationCheckpoint
from titanlite.nn.decoder import Decoder
from titanlite.ops.flash import SDPA_OPS
from titanlite.ops.quantized_linear import SCALED_MM
from titanlite.parallel.exchange import SIZES_OP, TRANSFER_OPS

# Kept in every mode: a recomputed score can differ in its last bit, and so could the choice.
ROUTING = [torch.ops.titanlite.choose_experts.default, SIZES_OP]
COSTLY = [
    *SDPA_OPS,
    *TRANSFER_OPS,
    SCALED_MM,
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.titanlite.attention_forward.default,
    torch.ops.titanlite.experts_forward.default,
]


def apply_recompute(model: Decoder, config: ActivationCheckpoint) -> None:
    if config.mode == "none":
        return
    option = "1" if config.mode == "full" else config.selective_ac_option
    for layer, block in model.blocks.items():
        if option == "experts":
            block.bulk.run = _recomputed(block.bulk.run, keep=())
        elif option == "op":
            block.run = _recomputed(block.run, keep=(*ROUTING, *COSTLY))
        elif (layer + 1) % int(option) == 0:
            block.run = _recomputed(block.run, keep=tuple(ROUTING) if block.sparse else ())


@functools.cache  # One function for all blocks, so that they share their compiled code.
def _recomputed(inner: Callable[..., Any], keep: tuple[Any, ...]) -> Callable[..., Any]:
    contexts = functools.partial(create_selective_checkpoint_contexts, list(keep))
    options: Any = {"context_fn": contexts} if keep else {}

    def run(*args: Any) -> Any:
        # Nothing in the model draws random numbers, so there is no generator state to restore.
        return checkpoint(inner, *args, use_reentrant=False, preserve_rng_state=False, **options)

    return run
