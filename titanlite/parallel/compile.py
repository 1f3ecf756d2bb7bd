"""torch.compile on each block. Blocks of one kind share their compiled code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from titanlite.config.schema import Config
from titanlite.errors import RunFailure, gist
from titanlite.nn.context import Context, Rotation
from titanlite.nn.decoder import Block, Decoder
from titanlite.ops.compiler import compiled, is_compile_error
from titanlite.output import say_once
from titanlite.parallel.world import World


class BlockCompiler:
    """If compiling is only the default, a block that cannot be compiled turns all blocks eager."""

    def __init__(self, config: Config, world: World, optional: bool) -> None:
        self.backend, self.patience_s = config.compile.backend, config.comm.init_timeout_seconds
        self.world, self.optional = world, optional
        self.has_given_up = False

    def apply(self, model: Decoder) -> None:
        for block in model.blocks.values():
            block.run = functools.partial(self._run, block.run, compiled(block.run, self.backend))

    def _run(
        self,
        eager: Callable[..., Any],
        graph: Callable[..., Any],
        block: Block,
        x: Tensor,
        rotation: Rotation,
        context: Context,
    ) -> Any:
        # Exact dispatch's shapes follow the routing. Validation uses it, and so compiles nothing.
        if not context.exact_dispatch and not self.has_given_up:
            if context.documents is not None:
                # The one size that varies between steps. The call is private in 2.11 to 2.14.
                torch._dynamo.mark_dynamic(context.documents, 0)
            try:
                return graph(block, x, rotation, context)
            except Exception as error:
                if not (self.optional and is_compile_error(error)):
                    raise
                self._give_up(error)
        kernels = dataclasses.replace(context.kernels, experts_compiler="")
        return eager(block, x, rotation, dataclasses.replace(context, kernels=kernels))

    def _give_up(self, error: Exception) -> None:
        """Compiled and eager blocks may order their collectives differently, so ranks never mix."""
        if not self.world.whole_stage_reaches("eager", self.patience_s):
            raise RunFailure(
                f"torch.compile failed on rank {self.world.rank} and not on others: {gist(error)}. "
                "Look at that node's disk and compiler, or run with --compile.no-enable."
            ) from None
        self.has_given_up = True
        say_once(
            f"note: The blocks run eagerly, which is slower. torch.compile failed on one with "
            f"{gist(error)}. --compile.enable shows the whole error."
        )
