"""torch.compile on each block. Blocks of one kind share their compiled code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from titanlite.nn.context import Context, Rotation
from titanlite.nn.decoder import Block, Decoder


def apply_compile(model: Decoder, backend: str) -> None:
    for block in model.blocks.values():
        compiled = torch.compile(block.run, backend=backend, fullgraph=True, dynamic=False)
        block.run = functools.partial(_run, block.run, compiled)


def _run(
    eager: Callable[..., Any],
    compiled: Callable[..., Any],
    block: Block,
    x: Tensor,
    rotation: Rotation,
    context: Context,
) -> Any:
    if context.exact_dispatch:
        # Its shapes follow the routing. Validation comes this way too, and so compiles nothing.
        kernels = dataclasses.replace(context.kernels, experts_compiler="")
        return eager(block, x, rotation, dataclasses.replace(context, kernels=kernels))
    if context.documents is not None:
        # The one size that varies between steps. The call is private in 2.11 to 2.13.
        torch._dynamo.mark_dynamic(context.documents, 0)
    return compiled(block, x, rotation, context)
