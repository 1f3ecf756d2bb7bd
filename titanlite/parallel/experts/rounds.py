"""A layer whose load is beyond its memory. It is slower, and needs no more than a layer at the limit."""

import torch
from torch import Tensor

from titanlite.ops.experts.stages import ExpertWeights
from titanlite.parallel.experts.lanes import Lanes
from titanlite.parallel.experts.trip import Demand, Named, Task, Trip


class LeanTrips:
    """Stands for a `Trip`. It keeps only its input, and makes a trip for each round of each pass."""

    repeats_projection = True

    def __init__(self, x: Tensor, ids: Tensor, scores: Tensor, lanes: Lanes, task: Task) -> None:
        self.inputs, self.lanes, self.task = (
            [each.clone() for each in (x, ids, scores)],
            lanes,
            task,
        )
        # Neighbouring tokens choose alike, so they go to different rounds.
        count = lanes.sizes.rounds
        self.rounds = [slice(first, None, count) for first in range(count)]
        self.demands: list[list[Tensor]] = []

    def demand(self) -> Demand:
        by_hop = [torch.stack(each) for each in zip(*self.demands, strict=True)]
        return Demand(
            [each.amax(0) * len(self.rounds) for each in by_hop],
            [each.sum(0, dtype=each.dtype) for each in by_hop],
        )

    def forward(self, weights: ExpertWeights, adapters: list[Tensor]) -> Tensor:
        out = torch.empty_like(self.inputs[0])
        for tokens in self.rounds:
            trip = self._trip(tokens, self.task._replace(wanted=()))
            out[tokens] = trip.forward(weights, adapters)
            self.demands.append(trip.demand().total)
        return out

    def send_gradient(self, grad: Tensor) -> None:
        self.grad = grad.clone()

    def backward(self, weights: ExpertWeights, adapters: list[Tensor], found: Named) -> Named:
        x, _ids, scores = self.inputs
        whole = {"x": x, "scores": scores}  # A round's gradients take the place of its inputs.
        for tokens in self.rounds:
            trip = self._trip(tokens, self.task)
            trip.send_gradient(self.grad[tokens])
            for name, gradient in trip.backward(weights, adapters, found).items():
                whole[name][tokens] = gradient
        return whole

    def _trip(self, tokens: slice, task: Task) -> Trip:
        x, ids, scores = (each[tokens] for each in self.inputs)
        return Trip(x, ids, scores, self.lanes, task)
