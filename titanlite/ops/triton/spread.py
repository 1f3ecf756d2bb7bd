"""`ops/experts/spread.py` in one launch, with a program for each peer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops.experts.spread import Room, Spread
from titanlite.ops.triton import launch
from titanlite.ops.triton.loops import loaded_range

CHOICES_AT_ONCE = 2048


@triton.jit
def _store_rows(
    sources: tl.tensor,
    ids_by_row: tl.tensor,
    scores_by_row: tl.tensor,
    row: tl.tensor,
    is_stored: tl.tensor,
    token: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    TOP_K: tl.constexpr,
):
    lane = tl.arange(0, scores.shape[1])[None, :]
    at, mask = row[:, None] * TOP_K + lane, is_stored[:, None] & (lane < TOP_K)
    tl.store(sources + row, token, mask=is_stored)
    tl.store(scores_by_row + at, scores, mask=mask)
    tl.store(ids_by_row + at, ids.to(tl.int64), mask=mask)


@triton.jit(do_not_specialize=["tokens", "experts", "peers", "piece_rows", "all_pieces", "own"])
def spread_kernel(
    ids: tl.tensor,
    scores: tl.tensor,
    sizes: tl.tensor,
    sources: tl.tensor,
    ids_by_row: tl.tensor,
    scores_by_row: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    demand: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    peers: tl.tensor,
    piece_rows: tl.tensor,
    all_pieces: tl.tensor,
    own: tl.tensor,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    PEER_LANES: tl.constexpr,
    BM: tl.constexpr,
):
    """The program `peers` takes the absent choices, and has no rows. There are one or two pieces."""
    peer, other = tl.program_id(0), tl.arange(0, PEER_LANES)
    size = tl.load(sizes + peer, mask=peer < peers, other=0)
    earlier = tl.load(sizes + other, mask=(other < peer) & (other != own), other=0)
    start = tl.where(peer == own, all_pieces * piece_rows, tl.sum(earlier, 0))
    pieces = tl.where(peer == own, 1, all_pieces)

    lane = tl.arange(0, LANES)[None, :]
    visits, pairs, pairs_in_first = 0 * size, 0 * size, 0 * size
    for first in loaded_range(0, tokens, BM):
        token = first + tl.arange(0, BM)
        at, inside = token[:, None] * TOP_K + lane, (token[:, None] < tokens) & (lane < TOP_K)
        local = tl.load(ids + at, mask=inside, other=-1).to(tl.int32) - peer * experts
        is_mine = inside & (local >= 0) & (local < experts)
        count = tl.sum(is_mine.to(tl.int32), 1)
        comes = tl.minimum(count, 1)
        turn = visits + tl.cumsum(comes, 0) - comes
        fits = (count > 0) & (turn < size * pieces)
        row = tl.where(fits, start + turn % pieces * piece_rows + turn // pieces, 0)
        is_first = lane == tl.min(tl.where(is_mine, lane, LANES), 1)[:, None]
        tl.store(slots + at, row[:, None], mask=is_mine)
        tl.store(present + at, is_first & fits[:, None], mask=is_mine)
        score = tl.load(scores + at, mask=is_mine, other=0.0)
        their_ids = tl.where(is_mine, local, experts)
        _store_rows(sources, ids_by_row, scores_by_row, row, fits, token, score, their_ids, TOP_K)
        visits += tl.sum(comes, 0)
        pairs += tl.sum(count, 0)
        pairs_in_first += tl.sum(tl.where(turn % pieces == 0, count, 0), 0)

    for first in loaded_range(visits, size * pieces, BM):
        turn = first + tl.arange(0, BM)
        row = start + turn % pieces * piece_rows + turn // pieces
        zeros = tl.zeros((BM, LANES), tl.float32)
        is_row, absent = turn < size * pieces, zeros + experts
        _store_rows(sources, ids_by_row, scores_by_row, row, is_row, 0, zeros, absent, TOP_K)
    fullest = tl.maximum(pairs_in_first, pairs - pairs_in_first)
    tl.store(demand + peer, visits, mask=peer < peers)
    tl.store(demand + peers + peer, fullest * pieces, mask=peer < peers)


def spread(ids: Tensor, scores: Tensor, experts: int, room: Room) -> Spread:
    assert room.pieces <= 2
    (tokens, top_k), peers = ids.shape, len(room.sizes)
    found = Spread(
        sources=ids.new_empty(room.rows, dtype=torch.int32),
        ids=ids.new_empty(room.rows, top_k),
        scores=scores.new_empty(room.rows, top_k),
        slots=ids.new_empty(ids.shape, dtype=torch.int32),
        present=ids.new_empty(ids.shape, dtype=torch.bool),
        demand=ids.new_empty(2, peers, dtype=torch.int32),
    )
    lanes = triton.next_power_of_2(top_k)
    sizes = tokens, experts, peers, room.piece_rows, room.pieces, room.own
    tile = {"LANES": lanes, "PEER_LANES": launch.lanes(peers), "BM": CHOICES_AT_ONCE // lanes}
    launch.run(
        spread_kernel,
        (peers + 1,),
        (*launch.contiguous(ids, scores), room.sizes, *found, *sizes),
        {"TOP_K": top_k, **tile, "num_warps": 8},
    )
    return found
