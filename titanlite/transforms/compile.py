"""torch.compile on each block. Blocks of one kind share their compiled code."""

import dataclasses
import types
from collections.abc import Callable

import torch
from torch import Tensor

from titanlite import torch_private
from titanlite.errors import RunFailure, gist
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.ops.compiler import compiled
from titanlite.output import say_once
from titanlite.transforms.wrap import wrap

Forward = Callable[[Tensor, ForwardContext], Tensor]


def _call(forward: Forward, x: Tensor, context: ForwardContext) -> Tensor:
    return forward(x, context)


class BlockCompiler:
    """If compiling is `optional`, a block that cannot be compiled turns all blocks eager."""

    def __init__(
        self, backend: str, optional: bool, rank: int, peers_fail_too: Callable[[], bool]
    ) -> None:
        """`peers_fail_too` waits for the ranks that run the same blocks to call it as well."""
        self.optional, self.rank, self.peers_fail_too = optional, rank, peers_fail_too
        # Compiled code is kept on the code object, and does not notice that a class's method was
        # replaced. With a copy, a later job in this process never runs an earlier one's model.
        self.graph = compiled(types.FunctionType(_call.__code__.replace(), globals()), backend)
        self.has_given_up = False

    def apply(self, model: Decoder) -> None:
        for block in model.blocks.values():
            wrap(block, self._run)

    def _run(self, forward: Forward, x: Tensor, context: ForwardContext) -> Tensor:
        # Validation is too short to repay a second compile.
        if torch.is_grad_enabled() and not self.has_given_up:
            if context.documents is not None:  # Their number is the one size that varies.
                torch_private.mark_length_dynamic(context.documents)
            try:
                return self.graph(forward, x, context)
            except Exception as error:
                if not (self.optional and torch_private.is_compile_error(error)):
                    raise
                self._give_up(error)
        kernels = context.kernels.compiling("experts", "")
        return forward(x, dataclasses.replace(context, kernels=kernels))

    def _give_up(self, error: Exception) -> None:
        """Compiled and eager blocks may order their collectives differently, so ranks never mix."""
        if not self.peers_fail_too():
            raise RunFailure(
                f"torch.compile failed on rank {self.rank} and not on others: {gist(error)}. "
                "Look at that node's disk and compiler, or run with --compile.no-enable."
            ) from None
        self.has_given_up = True
        say_once(
            f"note: The blocks run eagerly, which is slower. torch.compile failed on one with "
            f"{gist(error)}. --compile.enable shows the whole error."
        )
