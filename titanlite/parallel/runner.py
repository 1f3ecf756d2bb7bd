"""Runs microbatches through this rank's part of a model, with or without a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from titanlite.nn.context import Inputs
from titanlite.nn.decoder import Decoder
from titanlite.parallel.fsdp import prepare_microbatch, reshard
from titanlite.parallel.gradient_sums import GradientSums
from titanlite.parallel.local_weights import LocalWeights
from titanlite.parallel.mesh import World
from titanlite.parallel.pipeline import Pipeline
from titanlite.parallel.tensor_parallel import sum_whole_gradients


@dataclass
class Runner:
    """The losses that it returns are this rank's share."""

    stages: list[Decoder]
    world: World
    pipeline: Pipeline | None
    local_weights: LocalWeights
    keeps_gathered: bool
    """Whether FSDP keeps a block's gathered weights after its forward."""
    keeps_gradients: bool
    """Whether whole gradients add up over the microbatches, and are then reduced once."""
    offloads: bool
    exact_sums: GradientSums | None
    """Under `debug.layout_invariant`, this takes the gradients before anything else reduces them."""

    def train(self, microbatches: Sequence[Inputs]) -> Tensor:
        """Leave the reduced gradients on the parameters."""
        run = self.pipeline.train if self.pipeline else self._accumulate
        if self.exact_sums:
            self.exact_sums.start(self.stages)
        total = run(microbatches)
        self.local_weights.release()
        for stage in self.stages:
            sum_whole_gradients(stage, self.world)
        if self.exact_sums:
            self.exact_sums.finish()
        return total

    def evaluate(self, inputs: Inputs) -> Tensor:
        """Run forward alone. Call `reshard` after the last such pass."""
        loss = self.pipeline.evaluate(inputs) if self.pipeline else self.stages[0](*inputs)
        self.local_weights.release()
        return loss

    def reshard(self) -> None:
        for stage in self.stages:
            reshard(stage)

    def set_training(self, is_training: bool) -> None:
        for stage in self.stages:
            stage.train(is_training)

    def _accumulate(self, microbatches: Sequence[Inputs]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for number, inputs in enumerate(microbatches, 1):
            is_last = number == len(microbatches)
            prepare_microbatch(
                self.stages[0], is_last, self.keeps_gathered, self.keeps_gradients, self.offloads
            )
            loss = self.stages[0](*inputs)
            loss.backward()
            total += loss.detach()
        return total
