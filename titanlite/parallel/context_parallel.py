"""Context parallelism: each rank holds a run of every row's tokens.

Only where tokens meet, the ranks trade that for a share of the heads over whole rows (as in
DeepSpeed-Ulysses). Every rank then has the same causal work, and windows, sinks and document masks
need no second implementation.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

from torch import Tensor

from titanlite.errors import UserError
from titanlite.nn.attention import CausalAttention
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.sharding import sharding_of
from titanlite.parallel.collectives import Group, swap, total
from titanlite.transforms.wrap import wrap

SEQUENCE, HEADS = 1, 2


def apply_context_parallel(model: Decoder, group: Group) -> None:
    for block in model.blocks.values():
        mixer = block.attention
        if method := sharding_of(type(mixer)).by_heads:
            wrap(mixer, functools.partial(_on_whole_rows, group), method)
            continue
        attends = [module for module in mixer.modules() if isinstance(module, CausalAttention)]
        if not attends:
            raise UserError(
                f"the mixer {block.config.mixer.kind!r} declares context parallelism, which splits "
                "a CausalAttention module, and it has none. Add one, or remove the declaration."
            )
        if method := sharding_of(type(mixer)).keys_and_values:
            wrap(mixer, functools.partial(_traded_results, group), method)
        for attend in attends:
            wrap(attend, functools.partial(ulysses_attention, group, bool(method)))


def balance_whole_rows(model: Decoder, group: Group) -> None:
    """The auxiliary loss is per row, so a router needs the load of all of the row's tokens."""
    for router in model.routers.values():
        wrap(router, functools.partial(_load_of_whole_rows, group), "relative_load")


def ulysses_attention(
    group: Group,
    keys_are_traded: bool,
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: ForwardContext,
    sinks: Tensor | None = None,
) -> Tensor:
    if not keys_are_traded:
        k, v = _trade(group, k, v)
    q = swap(q, group, split=HEADS, join=SEQUENCE)
    sinks = None if sinks is None else sinks.chunk(group.size)[group.rank]
    return swap(attend(q, k, v, context, sinks), group, split=SEQUENCE, join=HEADS)


def _on_whole_rows(
    group: Group,
    mix: Callable[..., Tensor],
    inputs: tuple[Tensor, ...],
    weights: tuple[Tensor, ...],
    context: ForwardContext,
) -> Tensor:
    inputs = tuple(swap(each, group, split=HEADS, join=SEQUENCE) for each in inputs)
    weights = tuple(each.chunk(group.size)[group.rank] for each in weights)
    out = mix(inputs, weights, dataclasses.replace(context, positions=context.row_positions))
    return swap(out, group, split=SEQUENCE, join=HEADS)


def _traded_results(
    group: Group, make: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    return _trade(group, *make(*inputs))


def _trade(group: Group, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return this rank's heads of the keys and values, over whole rows."""
    copies = group.size // math.gcd(group.size, k.shape[HEADS])
    if copies > 1:  # Some ranks share a key head.
        k, v = (t[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for t in (k, v))
    k, v = (swap(t, group, split=HEADS, join=SEQUENCE) for t in (k, v))
    return k, v


def _load_of_whole_rows(group: Group, _: Callable[..., Tensor], counts: Tensor) -> Tensor:
    """Each rank's loss covers its own tokens, so it takes a share of the whole row's load."""
    counts = total(counts, group)
    return counts / (counts.mean(-1, keepdim=True) * group.size)
