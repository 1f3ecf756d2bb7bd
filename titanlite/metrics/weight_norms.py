"""The norms of the weights and of one update. The next step's host read brings them back."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from titanlite import torch_private
from titanlite.nn.decoder import Decoder
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local

COPIED_ELEMENTS = 2**25
"""An update is measured on a copy of the weights. Of more than this, every n-th is copied."""


class WeightNorms:
    def __init__(self, model: Decoder, names: list[str], world: World) -> None:
        """`names` are those of the trained parameters, on all pipeline stages."""
        self.names, self.world = names, world
        self.weights = {
            name: weight
            for name, weight in model.named_parameters()
            if weight.requires_grad and world.holds_first_copy(name, weight)
        }
        self.squares = torch.zeros(2, len(names), dtype=torch.float64, device=world.device)
        """This rank's share for the weights and for their change. A CUDA graph reads it in place."""

    @contextlib.contextmanager
    def around_update(self) -> Iterator[None]:
        """Measure what is done to the weights within this, and the weights after it."""
        with torch.no_grad():
            shards = {name: local(weight).detach() for name, weight in self.weights.items()}
        shards = {name: shard.view(-1) for name, shard in shards.items() if shard.numel()}
        stride = _stride(sum(map(len, shards.values())))
        samples = [shard[::stride] for shard in shards.values()]
        before = [sample.to(torch.float32, copy=True) for sample in samples]
        yield
        if shards:
            changes = [old.sub_(new) for old, new in zip(before, samples, strict=True)]
            shares = [
                len(shard) / len(old) for shard, old in zip(shards.values(), before, strict=True)
            ]
            of_weights = self._squares(list(shards), list(shards.values()), None)
            of_changes = self._squares(list(shards), changes, shares if stride > 1 else None)
            self.squares.copy_(torch.stack([of_weights, of_changes]), non_blocking=True)

    def read(self) -> np.ndarray:
        """Wait for them, where no step follows at once. All ranks call this."""
        squares = self.squares.clone()
        if self.world.layout.ranks > 1:
            dist.all_reduce(squares)
        return squares.cpu().numpy()

    def _squares(self, held: list[str], parts: list[Tensor], scales: list[float] | None) -> Tensor:
        norms = torch_private.foreach_norm(parts, 2, dtype=torch.float32)
        if scales:
            torch_private.foreach_mul_(norms, [math.sqrt(scale) for scale in scales])
        by_name, zero = dict(zip(held, norms, strict=True)), torch.zeros_like(norms[0])
        return torch.stack([by_name.get(name, zero) for name in self.names]).double().square()


def _stride(elements: int) -> int:
    """It has no factor of a usual width, so that it meets every column."""
    least = max(1, math.ceil(elements / COPIED_ELEMENTS))
    return next(n for n in itertools.count(least) if math.gcd(n, 2 * 3 * 5 * 7 * 11) == 1)
