"""A counting sort of token-expert pairs, which gives the order that `grouped.sort_pairs` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops.experts.grouped import Sorted, row_count
from titanlite.ops.triton import launch
from titanlite.ops.triton.loops import loaded_range

CHUNK = 2048
"""Each program looks for one expert's pairs among this many."""


@triton.jit
def _chunk(ids: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr):
    """Return this program's pairs, and which of them are its expert's."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    return pair, tl.load(ids + pair, mask=pair < count, other=-1) == tl.program_id(1)


@triton.jit(do_not_specialize=["rows"])
def count_kernel(
    ids: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    CHUNK: tl.constexpr,
):
    """Fill `counts` [experts, chunks], and give every row the last pair until it is placed."""
    _, is_mine = _chunk(ids, count, CHUNK)
    at = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(counts + at, tl.sum(is_mine.to(tl.int32), 0))
    # Blank rows and padding keep that pair, whose slot is elsewhere.
    for part in loaded_range(at, tl.cdiv(rows, CHUNK), tl.num_programs(0) * tl.num_programs(1)):
        row = part * CHUNK + tl.arange(0, CHUNK)
        tl.store(pairs + row, count - 1, mask=row < rows)


@triton.jit(do_not_specialize=["experts", "room", "last_row"])
def place_kernel(
    ids: tl.tensor,
    through: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    room: tl.tensor,
    last_row: tl.tensor,
    LEAST: tl.constexpr,
    ALIGN: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Give each pair its row. `through` has each expert's running count, chunk by chunk.

    An expert gets at least `LEAST` rows, and all together at most `room` before they are aligned.
    The programs of the expert `experts` take the absent pairs, for which there is no room.
    """
    chunk, chunks, expert = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    lane = tl.arange(0, LANES)
    totals = tl.load(through + (lane + 1) * chunks - 1, mask=lane < experts, other=0)
    wanted = tl.where(lane < experts, tl.maximum(totals, LEAST), 0)
    wanted_ends = tl.cumsum(wanted, 0)
    kept = tl.minimum(wanted_ends, room) - tl.minimum(wanted_ends - wanted, room)
    aligned = (kept + ALIGN - 1) // ALIGN * ALIGN
    if chunk + expert == 0:
        tl.store(ends + lane, tl.cumsum(aligned, 0), mask=lane < experts)

    pair, is_mine = _chunk(ids, count, CHUNK)
    has_earlier = (chunk > 0) & (expert < experts)
    earlier = tl.load(through + expert * chunks + chunk - 1, mask=has_earlier, other=0)
    rank = earlier + tl.cumsum(is_mine.to(tl.int32), 0) - 1
    fits = rank < tl.sum(tl.where(lane == expert, kept, 0), 0)
    row = tl.sum(tl.where(lane < expert, aligned, 0), 0) + rank
    tl.store(slots + pair, tl.where(fits, row, last_row), mask=is_mine)
    tl.store(pairs + row, pair, mask=is_mine & fits)


def sort_pairs(
    ids: Tensor, experts: int, capacity: int | None, align: int = 1, training: bool = True
) -> Sorted:
    ids, count = ids.contiguous(), ids.numel()
    chunks = triton.cdiv(count, CHUNK)
    counts = ids.new_empty(experts, chunks, dtype=torch.int32)
    rows = row_count(ids, experts, capacity, align, training)
    room = rows if capacity is None else row_count(ids, experts, capacity, 1, training) - 1
    order = Sorted(*(counts.new_empty(size) for size in (rows, ids.shape, experts)))
    arguments = ids, counts, order.pairs, count, rows
    launch.run(count_kernel, (chunks, experts), arguments, {"CHUNK": CHUNK})
    launch.run(
        place_kernel,
        (chunks, experts + 1),
        (ids, counts.cumsum(1, dtype=torch.int32), *order, count, experts, room, rows - 1),
        {"LEAST": int(training), "ALIGN": align, "LANES": launch.lanes(experts), "CHUNK": CHUNK},
    )
    return order
