"""Activation checkpointing: which tensors backward recomputes instead of keeping."""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from titanlite.config.schema import ActivationCheckpoint
from titanlite.nn.decoder import Decoder
from titanlite.nn.unit import Unit
from titanlite.ops.flash import SDPA_OPS
from titanlite.parallel.exchange import SIZES_OP, TRANSFER_OPS

# Kept in every mode: a recomputed score can differ in its last bit, and so could the choice.
ROUTING = [torch.ops.titanlite.choose_experts.default, SIZES_OP]
COSTLY = [
    *SDPA_OPS,
    *TRANSFER_OPS,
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
            _recompute(block.bulk, keep=[])
        elif option == "op":
            _recompute(block, keep=ROUTING + COSTLY)
        elif (layer + 1) % int(option) == 0:
            _recompute(block, keep=ROUTING if block.sparse else [])


def _recompute(unit: Unit, keep: list[Any]) -> None:
    inner = unit.run
    options: Any = (
        {"context_fn": functools.partial(create_selective_checkpoint_contexts, keep)}
        if keep
        else {}
    )

    def run(*args: Any) -> Any:
        # Nothing in the model draws random numbers, so there is no generator state to restore.
        return checkpoint(inner, *args, use_reentrant=False, preserve_rng_state=False, **options)

    unit.run = run
