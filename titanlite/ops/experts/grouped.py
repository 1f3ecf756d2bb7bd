"""Token-expert pairs sorted by expert, and the grouped matmuls over them. All shapes are static."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.tiling import blocks

COLUMN_MULTIPLE = 8  # grouped_mm wants strides and pointers at multiples of 16 bytes.
WHOLE_TILE = 128  # A block that ends within a matmul's tile wastes the rest of it.


class Sorted(NamedTuple):
    """Where each token-expert pair sits among the sorted rows.

    Rows past `ends[-1]` are padding. They may hold anything, NaN included, and are never read.
    A row before that which no slot points at is blank: it is multiplied, with a score of zero.
    """

    pairs: Tensor
    """[rows]: the index of each row in the flattened [tokens, top_k]."""
    slots: Tensor
    """[tokens, top_k]: the row of each pair. Absent pairs point at the last row."""
    ends: Tensor
    """[experts], int32: where each expert's rows end."""

    def ends_within(self, rows: slice) -> Tensor:
        if rows.stop - rows.start == len(self.pairs):
            return self.ends
        return (self.ends - rows.start).clamp_(0, rows.stop - rows.start)


def row_count(
    ids: Tensor, experts: int, capacity: int | None, align: int = 1, training: bool = True
) -> int:
    """Return the number of rows that `sort_pairs` makes, blank ones and padding included."""
    blanks = experts if training else 0
    if capacity is None:
        return ids.numel() + blanks
    most_rows = min(capacity, ids.numel()) + blanks + experts * (align - 1)
    return most_rows // align * align + align


def sort_pairs(
    ids: Tensor, experts: int, capacity: int | None, align: int = 1, training: bool = True
) -> Sorted:
    """Sort the pairs of `ids` [tokens, top_k], which is not empty, by expert.

    With a `capacity`, an id may also be `experts`, which marks an absent pair. There is then room
    for that many pairs, and one more row that is always padding. `align`, which needs a capacity,
    pads each expert's rows to a multiple of it.

    In `training` an idle expert gets one blank row. Some cards leave an empty group's weight
    gradient unwritten, and zeroing it afterwards would be a pass over every expert's. Pairs over the
    `capacity` can still leave groups empty, so such a pass's gradients must be thrown away.
    """
    every = torch.arange(experts + 1, device=ids.device)
    # Idle experts keep their ids. The others get the id of an absent pair, which the last always has.
    blanks = every.scatter(0, ids.flatten(), experts) if training else every[-1:]
    narrow = torch.int16 if experts < 2**15 else torch.int32
    sorted_ids, pairs = torch.cat([ids.flatten(), blanks]).to(narrow).sort(stable=True)
    slots = pairs.argsort(stable=True)[: ids.numel()].view_as(ids)
    ends = torch.searchsorted(sorted_ids, every[:-1].to(narrow), right=True, out_int32=True)
    rows = row_count(ids, experts, capacity, 1, training)
    if capacity is not None:
        ends = ends.clamp(max=rows - 1)
        slots = slots.masked_fill(slots >= ends[-1], rows - 1)
    order = Sorted(pairs[:rows].clamp(max=ids.numel() - 1).int(), slots.int(), ends)
    if align == 1:
        return order
    return _aligned(order, row_count(ids, experts, capacity, align, training), align)


def _aligned(order: Sorted, rows: int, align: int) -> Sorted:
    counts = counts_of(order.ends)
    ends = ((counts + align - 1) // align * align).cumsum(0, dtype=torch.int32)
    shifts = F.pad(ends - order.ends, (1, 0))  # Each expert's rows move this far.
    slots = order.slots + shifts[torch.searchsorted(order.ends, order.slots, right=True)]
    row = torch.arange(rows, device=ends.device, dtype=torch.int32)
    last_row = len(order.pairs) - 1
    source = (row - shifts[torch.searchsorted(ends, row, right=True)]).clamp(max=last_row)
    pairs = order.pairs[source]
    return Sorted(pairs, slots.masked_fill(order.slots >= order.ends[-1], rows - 1), ends)


class ExpertTiling:
    """One call of the experts: its sort, each sorted row's token and score, and its blocks."""

    def __init__(
        self,
        order: Sorted,
        scores: Tensor,
        like: Tensor,
        limit: float,
        padded: bool,
        workspace: int,
        align: int = 1,
    ) -> None:
        self.order, self.limit, self.padded = order, limit, padded
        self.pair_scores, self.top_k = scores.contiguous().flatten(), scores.shape[1]
        self.dim, self.dtype, self.size = like.shape[1], like.dtype, like.itemsize
        self.workspace, self.align = workspace, align
        rows = len(order.pairs)
        self.all_rows = slice(0, rows)
        self.row_blocks = blocks(rows, self.dim * self.size, workspace, align)
        self.column_blocks = self.columns_of(rows)

    # Some kernels work these three out as they go, so they are made only on demand.
    @functools.cached_property
    def tokens(self) -> Tensor:
        return self.order.pairs // self.top_k

    @functools.cached_property
    def scores(self) -> Tensor:
        return self.pair_scores.index_select(0, self.order.pairs).masked_fill_(self.is_padding, 0)

    @functools.cached_property
    def is_padding(self) -> Tensor:
        """Whether each row is padding or blank."""
        pairs, slots, ends = self.order
        row = torch.arange(len(pairs), device=pairs.device, dtype=torch.int32)
        return (slots.flatten().index_select(0, pairs) != row) | (row >= ends[-1])

    def columns_of(self, rows: int) -> list[slice]:
        """Cut dim so that a block of this many rows fits the workspace."""
        whole_tile_fits = WHOLE_TILE * rows * self.size <= self.workspace
        multiple = WHOLE_TILE if whole_tile_fits else COLUMN_MULTIPLE
        return blocks(self.dim, rows * self.size, self.workspace, max(self.align, multiple))


def join(parts: list[slice], dim: int, compute: Callable[[slice], Tensor]) -> Tensor:
    """Concatenate `compute(part)` along `dim`, holding one part at a time."""
    piece = compute(parts[0])
    if len(parts) == 1:
        return piece
    whole = piece.new_empty([parts[-1].stop if d == dim else n for d, n in enumerate(piece.shape)])
    whole.narrow(dim, 0, parts[0].stop).copy_(piece)
    del piece
    for part in parts[1:]:
        whole.narrow(dim, part.start, part.stop - part.start).copy_(compute(part))
    return whole


def counts_of(ends: Tensor) -> Tensor:
    return ends - F.pad(ends[:-1], (1, 0))


def expand_bias(bias: Tensor, counts: Tensor, rows: int) -> Tensor:
    """Repeat each expert's bias over its rows, and zeros over the padding up to `rows`."""
    # With the padding counted as one more group the total is known, so the host never waits.
    padded = torch.cat([counts, rows - counts.sum(0, keepdim=True, dtype=counts.dtype)])
    return F.pad(bias, (0, 0, 0, 1)).repeat_interleave(padded, dim=0, output_size=rows)


def sum_by_expert(rows: Tensor, ends: Tensor) -> Tensor:
    """Return `expand_bias`'s gradient, as a matmul with ones: an indexed sum would use atomics."""
    sums = F.grouped_mm(rows.new_ones(len(rows), 8).T, rows, offs=ends)[:, 0]
    return sums.masked_fill((counts_of(ends) == 0)[:, None], 0)


def sum_by_token(rows: Tensor, slots: Tensor, padded: bool) -> Tensor:
    """Gather each token's rows and add them in fp32, in a fixed order, in one pass."""
    return F.embedding_bag(slots, rows, mode="sum", padding_idx=len(rows) - 1 if padded else None)
