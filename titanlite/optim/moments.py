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
            round_into(local(moment), values, self.noise(moment, key), self.backend)

    def noise(self, moment: Tensor, key: str) -> Noise:
        """Only a tensor's first two dimensions are ever sharded."""
        shard, region = locate(moment)
        strides = [math.prod(moment.shape[dim + 1 :]) for dim in range(moment.dim())]
        first = sum(part.start * stride for part, stride in zip(region, strides, strict=True))
        key_number = seed_of(f"{self.seed}/{key}")
        return Noise(key_number + first, shard.shape[1:].numel(), moment.shape[1:].numel())
