"""How a part of a block says which layouts it can run on. parallel/ does the splitting."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sharding:
    """Every part runs under data, expert and pipeline parallelism. These two it must declare."""

    context_parallel: bool = False
    """The part is right on a run of a row's tokens. In a mixer, only `self.attend` joins tokens,
    or else the method `by_heads`."""
    tensor_parallel: bool = False
    """The part is right on a run of a row's tokens or, given `by_input`, on a share of its heads or
    of its width."""
    by_output: tuple[str, ...] = ()
    """The linear layers and the parameters whose first dimension tensor parallelism splits."""
    by_input: str | None = None
    """The last linear layer. Each rank applies a share of its columns, and the results are summed."""
    split_losses: bool = False
    """Each loss or metric of the part is a sum over its heads or its width, so the ranks' add up."""
    keys_and_values: str | None = None
    """A method that returns the keys and values for `self.attend`. Context parallelism trades them
    there, so that backward can make them again instead of keeping them."""
    by_heads: str | None = None
    """A method `(inputs, weights, context)` in which each head joins tokens on its own. The inputs
    and the result are [batch, seq, heads...], and the weights [heads...]. Context parallelism calls
    it with whole rows, their positions, and a share of the heads."""


PER_TOKEN = Sharding(context_parallel=True, tensor_parallel=True)


def declared(part: type, name: str) -> Any:
    """Return an attribute that the class sets itself. A subclass's maths may break its parent's."""
    return vars(part).get(name)


def sharding_of(part: type) -> Sharding:
    return declared(part, "sharding") or Sharding()
