"""An optimizer's running means, which may be stored in bf16 and are always updated in fp32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from titanlite.config.schema import Config
from titanlite.nn.init import seed_of
from titanlite.ops.rounding import Noise, round_into
from titanlite.parallel.shards import local, locate


@dataclass(frozen=True)
class MomentStore:
    is_narrow: bool
    seed: int
    backend: str

    @staticmethod
    def of(config: Config, backend: str) -> "MomentStore":
        return MomentStore(config.optimizer.moment_dtype == "bfloat16", config.debug.seed, backend)

    def zeros_like(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight, dtype=torch.bfloat16 if self.is_narrow else None)

    def take(self, moment: Tensor) -> Tensor:
        """Return this rank's shard to update in place. Then give it to `put_back`."""
        return local(moment).float() if self.is_narrow else local(moment)

    def put_back(self, moment: Tensor, values: Tensor, key: str) -> None:
        """`key` names the moment and the update."""
        if self.is_narrow and values.numel():
            noise = _noise_of(moment, seed_of(f"{self.seed}/{key}"))
            round_into(local(moment), values, noise, self.backend)


def _noise_of(tensor: Tensor, key: int) -> Noise:
    """Only a tensor's first two dimensions are ever sharded."""
    shard, region = locate(tensor)
    strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.dim())]
    first = sum(part.start * stride for part, stride in zip(region, strides, strict=True))
    return Noise(key + first, shard.shape[1:].numel(), tensor.shape[1:].numel())
