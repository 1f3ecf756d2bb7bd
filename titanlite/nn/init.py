"""Initial weights that depend on the seed and the parameter's name, and on nothing else.

A module lists the rule for each of its own parameters and buffers in `self.inits`. Where it has
none, as in PyTorch's own modules, its `reset_parameters` runs under a seed of the module's name.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from titanlite.errors import UserError

Region = tuple[slice, ...]
BASE_STD = 0.02


def seed_of(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little") >> 1


@dataclass(frozen=True)
class Init:
    """A tensor's initial values: normal if `std` is given, and otherwise `constant`."""

    std: float | tuple[float, ...] = 0.0
    """Several deviations apply to equal runs of rows, as in a fused weight."""
    constant: float = 0.0
    cutoff: float = math.inf
    """Where the distribution is truncated, in standard deviations."""
    per_expert: bool = False
    """Each index of the first dimension has a seed of its own, so a rank draws only its experts."""

    def draw(self, shape: tuple[int, ...], key: str, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(seed_of(key))
        values = torch.empty(shape, device=device)
        if self.cutoff == math.inf:
            values.normal_(generator=generator)
        else:
            bound = math.erf(self.cutoff / math.sqrt(2))
            values.uniform_(-bound, bound, generator=generator).erfinv_().mul_(math.sqrt(2))
        stds = self.std if isinstance(self.std, tuple) else (self.std,)
        for rows, std in zip(values.chunk(len(stds)), stds, strict=True):
            rows.mul_(std)
        return values


ZEROS = Init()
ONES = Init(constant=1.0)


def depth_std(layer: int) -> float:
    """Return torchtitan's deviation for the weights that start smaller in deeper layers."""
    return BASE_STD / math.sqrt(2 * (layer + 1))


def whole(tensor: Tensor) -> tuple[Tensor, Region]:
    """Locate a tensor that is not sharded: all of it is here."""
    return tensor, tuple(slice(0, size) for size in tensor.shape)


@torch.no_grad()
def initialize(
    model: nn.Module,
    seed: int,
    device: torch.device,
    locate: Callable[[Tensor], tuple[Tensor, Region]] = whole,
    only: Callable[[str], bool] = lambda name: True,
) -> None:
    """Fill the model's fresh storage. `locate` gives a tensor's local part and its place."""
    forgotten = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not only(name):
            continue
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        init = getattr(module, "inits", {}).get(attribute)
        can_reset = hasattr(module, "reset_parameters")
        local, region = locate(tensor)
        if local.numel() and init is not None:
            _fill(local, region, tuple(tensor.shape), init, f"{seed}/{name}", device)
        elif local.numel() and can_reset:
            local.copy_(_after_reset(module, f"{seed}/{owner}")[attribute][region])
        if not (init or can_reset) or local.isnan().any():
            forgotten.append(name)
    if forgotten:
        raise UserError(
            f"never initialised: {', '.join(forgotten)}. Give each a rule in its module's `inits`."
        )


def _after_reset(module: Any, key: str) -> dict[str, Tensor]:
    """Run `reset_parameters` on whole tensors, which stand in for the module's own shards."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    tensors = {
        name: torch.full(t.shape, math.nan) if t.is_floating_point() else torch.zeros(t.shape)
        for name, t in own
    }
    vars(module).update(tensors)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of(key))
            module.reset_parameters()
    finally:
        for name in tensors:
            del vars(module)[name]
    return tensors


def _fill(
    local: Tensor,
    region: Region,
    shape: tuple[int, ...],
    init: Init,
    key: str,
    device: torch.device,
) -> None:
    if not init.std:
        local.fill_(init.constant)
    elif init.per_expert:
        for row, expert in zip(local, range(region[0].start, region[0].stop), strict=True):
            row.copy_(init.draw(shape[1:], f"{key}/{expert}", device)[region[1:]])
    else:
        local.copy_(init.draw(shape, key, device)[region])
