"""Times the parts of a step in which a rank waits for no other, to find the slowest rank.

Whole steps take equally long on every rank, since the quick ones wait.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from titanlite.nn.decoder import Decoder
from titanlite.nn.dispatch import LocalDispatcher
from titanlite.ops.devices import is_recording_graph
from titanlite.transforms.wrap import wrap


class Stopwatch:
    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.marks: list[Any] = []

    def attach(self, model: Decoder, rows_are_split: bool) -> None:
        """Time the forward pass of the blocks and the loss. FSDP's hooks run outside it."""
        for block in model.blocks.values():
            # In a collective the quick ranks wait for the slow one, and would seem as slow.
            experts_are_split = block.is_moe and not isinstance(
                block.moe.dispatcher, LocalDispatcher
            )
            if not rows_are_split and not experts_are_split:
                wrap(block, self._timed)
        if model.output is not None:
            wrap(model.output, self._timed)

    def take(self) -> float:
        """Return the seconds timed since the last call. After a host read, this does not wait."""
        spans, self.marks = zip(self.marks[::2], self.marks[1::2], strict=False), []
        return sum(a.elapsed_time(b) / 1000 if self.on_gpu else b - a for a, b in spans)

    def _mark(self) -> None:
        if not self.on_gpu:
            self.marks.append(time.perf_counter())
        elif not is_recording_graph():  # A graph's events have no times.
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()

    def _timed(self, forward: Callable[..., Any], *args: Any) -> Any:
        self._mark()
        result = forward(*args)
        self._mark()
        return result
