"""How many ranks do what. Pure arithmetic, so a bad layout is refused before any process starts."""

import math
from dataclasses import dataclass

from titanlite.config.schema import Parallelism, Training
from titanlite.errors import UserError
from titanlite.nn.shape import Shape


@dataclass(frozen=True)
class Layout:
    replicate: int = 1
    shard: int = 1
    expert: int = 1
    """Adds no ranks: each copy of the model splits its experts over this many of its own."""

    @property
    def ranks(self) -> int:
        return self.replicate * self.shard

    @property
    def data(self) -> int:
        """How many ranks read different rows."""
        return self.replicate * self.shard

    def __str__(self) -> str:
        return ", ".join(f"{kind} {n}" for kind, n in vars(self).items() if n > 1) or "one process"


@dataclass(frozen=True)
class Batching:
    rows: int
    """In one step, on all ranks."""
    microbatch: int
    accumulation: int


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def one_of(options: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, options[:-1])), str(options[-1])]))


def plan_layout(config: Parallelism, shape: Shape, ranks: int) -> Layout:
    replicate, shard = config.data_parallel_replicate_degree, config.data_parallel_shard_degree
    if ranks % replicate:
        raise UserError(
            f"parallelism.data_parallel_replicate_degree = {replicate} does not divide the "
            f"{ranks} ranks. Use {one_of(divisors(ranks))}."
        )
    if shard not in (-1, ranks // replicate):
        raise UserError(
            f"parallelism.data_parallel_shard_degree = {shard} needs {shard * replicate} ranks, "
            f"and there are {ranks}. Set it to -1, or change NGPU."
        )
    shard, expert = ranks // replicate, config.expert_parallel_degree if shape.moe_layers else 1
    if shape.num_experts % expert or shard % expert:
        whose = (
            f"the model's {shape.num_experts} experts"
            if shape.num_experts % expert
            else f"the {shard} ranks that share a copy of the model"
        )
        raise UserError(
            f"parallelism.expert_parallel_degree = {expert} does not divide {whose}.\n"
            f"On {ranks} ranks, use {one_of(divisors(math.gcd(shape.num_experts, shard)))}."
        )
    return Layout(replicate, shard, expert)


def plan_batching(config: Training, layout: Layout) -> Batching:
    """Split a step's rows. The microbatch shrinks if that is the only way to keep their number."""
    rows = config.global_batch_size
    if rows == -1:
        rows = config.local_batch_size * layout.data
    if rows % layout.data:
        raise UserError(
            f"training.global_batch_size = {rows} cannot be split over {layout.data} data-parallel "
            f"ranks. Use {one_of(divisors(rows)[-8:])} ranks, or a multiple of {layout.data} rows."
        )
    each = rows // layout.data
    microbatch = max(n for n in divisors(each) if n <= config.local_batch_size)
    return Batching(rows, microbatch, each // microbatch)
