"""Flash attention over packed documents, with a window and sinks. Nothing is added atomically.

The batch is one run of tokens, and tensors are [tokens, heads, width]. A program visits only the
tiles that its tokens can reach. Queries and keys are multiplied in two runs of columns, `MAIN` and
`REST`, so that a width such as 192 is not padded to a power of two.
"""

import math

import triton
import triton.language as tl

from titanlite.ops.triton.loops import loaded_range

LOG2_E = tl.constexpr(math.log2(math.e))
EDGES = tl.constexpr(32)
SIZES = ["edges", "tokens", "seq", "window", "heads", "kv_heads"]


@triton.jit
def _reach(
    token: tl.tensor, documents: tl.tensor, edges: tl.tensor, seq: tl.tensor, window: tl.tensor
):
    """Return the first key that each token sees, and the end of the queries that see it."""
    start = token // seq * seq
    stop = start + seq
    if documents is not None:
        for first in loaded_range(0, edges, EDGES):
            edge = tl.load(documents + tl.minimum(first + tl.arange(0, EDGES), edges - 1))[None, :]
            is_before = edge <= token[:, None]
            start = tl.maximum(start, tl.max(tl.where(is_before, edge, 0), 1))
            stop = tl.minimum(stop, tl.min(tl.where(is_before, stop[:, None], edge), 1))
    return tl.maximum(start, token - window + 1), tl.minimum(stop, token + window)


@triton.jit
def _tile(
    tensor: tl.tensor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FROM: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Return the pointers and the mask of a tile of one head."""
    first, tokens, head, heads = place
    row, column = tl.arange(0, ROWS)[:, None], FROM + tl.arange(0, COLUMNS)[None, :]
    corner = tensor + (first.to(tl.int64) * heads + head) * WIDTH
    return corner + (row * heads * WIDTH + column), (first + row < tokens) & (column < WIDTH)


@triton.jit
def _load(
    tensor: tl.tensor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FROM: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    pointers, inside = _tile(tensor, place, ROWS, WIDTH, FROM, COLUMNS)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def _load_values(
    v: tl.tensor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Heads lie `STRIDE` apart, so the values can be a slice of a wider tensor."""
    pointers, inside = _tile(v, place, ROWS, STRIDE, 0, COLUMNS)
    return tl.load(pointers, mask=inside & (tl.arange(0, COLUMNS)[None, :] < WIDTH), other=0.0)


@triton.jit
def _store(
    values: tl.tensor, tensor: tl.tensor, place: tl.tuple, WIDTH: tl.constexpr, FROM: tl.constexpr
):
    pointers, inside = _tile(tensor, place, values.shape[0], WIDTH, FROM, values.shape[1])
    tl.store(pointers, values.to(tensor.dtype.element_ty), mask=inside)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _by_row_and_head(token: tl.tensor, head: tl.tensor, heads: tl.tensor, seq: tl.tensor):
    """Return the place in a [batch, heads, seq]."""
    return ((token // seq).to(tl.int64) * heads + head) * seq + token % seq


@triton.jit(do_not_specialize=SIZES)
def attention_forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    documents: tl.tensor,
    edges: tl.tensor,
    tokens: tl.tensor,
    seq: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    QK: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Fill `out` and `lse` for BM queries of one head."""
    first, head = tl.program_id(0) * BM, tl.program_id(1)
    query = tl.minimum(first + tl.arange(0, BM), tokens - 1)
    first_key, _ = _reach(query, documents, edges, seq, window)
    mine = first, tokens, head, heads
    q_main = _load(q, mine, BM, QK, 0, MAIN)
    if REST > 0:
        q_rest = _load(q, mine, BM, QK, MAIN, REST)

    # The highest logit starts finite, because a query may see nothing in its first tiles.
    highest, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    if sinks is not None:
        highest, total = total + tl.load(sinks + head).to(tl.float32) * LOG2_E, total + 1
    weighted = tl.zeros((BM, V_BLOCK), tl.float32)
    first_tile = tl.min(first_key, 0) // BN
    for turn in loaded_range(0, tl.max(query, 0) // BN + 1 - first_tile, 1):
        start = (first_tile + turn) * BN
        theirs = start, tokens, head // (heads // kv_heads), kv_heads
        logits = _dot(q_main, tl.trans(_load(k, theirs, BN, QK, 0, MAIN)), None)
        if REST > 0:
            logits = _dot(q_rest, tl.trans(_load(k, theirs, BN, QK, MAIN, REST)), logits)
        key = start + tl.arange(0, BN)[None, :]
        is_seen = (key >= first_key[:, None]) & (key <= query[:, None])
        logits = tl.where(is_seen, logits * (scale * LOG2_E), -float("inf"))
        new_highest = tl.maximum(highest, tl.max(logits, 1))
        probs, shrink = tl.exp2(logits - new_highest[:, None]), tl.exp2(highest - new_highest)
        values = _load_values(v, theirs, BN, V, V_STRIDE, V_BLOCK)
        weighted = _dot(probs, values, weighted * shrink[:, None])
        highest, total = new_highest, total * shrink + tl.sum(probs, 1)

    _store(weighted / total[:, None], out, mine, V, 0)
    is_real = first + tl.arange(0, BM) < tokens
    at = _by_row_and_head(query, head, heads, seq)
    tl.store(lse + at, (highest + tl.log2(total)) / LOG2_E, mask=is_real)


@triton.jit(do_not_specialize=SIZES)
def attention_queries_kernel(
    grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    grad_q: tl.tensor,
    lse_by_head: tl.tensor,
    overlaps: tl.tensor,
    documents: tl.tensor,
    edges: tl.tensor,
    tokens: tl.tensor,
    seq: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    QK: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Fill `grad_q` for BM queries of one head, and the two [heads, tokens] that the keys need."""
    first, head = tl.program_id(0) * BM, tl.program_id(1)
    query = tl.minimum(first + tl.arange(0, BM), tokens - 1)
    first_key, _ = _reach(query, documents, edges, seq, window)
    mine = first, tokens, head, heads
    grad_out = _load(grad, mine, BM, V, 0, V_BLOCK)
    overlap = tl.sum(grad_out.to(tl.float32) * _load(out, mine, BM, V, 0, V_BLOCK), 1)
    log_total = tl.load(lse + _by_row_and_head(query, head, heads, seq)) * LOG2_E
    at, is_real = head.to(tl.int64) * tokens + query, first + tl.arange(0, BM) < tokens
    tl.store(overlaps + at, overlap, mask=is_real)
    tl.store(lse_by_head + at, log_total, mask=is_real)

    q_main, grad_main = _load(q, mine, BM, QK, 0, MAIN), tl.zeros((BM, MAIN), tl.float32)
    if REST > 0:
        q_rest, grad_rest = _load(q, mine, BM, QK, MAIN, REST), tl.zeros((BM, REST), tl.float32)
    first_tile = tl.min(first_key, 0) // BN
    for turn in loaded_range(0, tl.max(query, 0) // BN + 1 - first_tile, 1):
        start = (first_tile + turn) * BN
        theirs = start, tokens, head // (heads // kv_heads), kv_heads
        k_main = _load(k, theirs, BN, QK, 0, MAIN)
        logits = _dot(q_main, tl.trans(k_main), None)
        if REST > 0:
            k_rest = _load(k, theirs, BN, QK, MAIN, REST)
            logits = _dot(q_rest, tl.trans(k_rest), logits)
        key = start + tl.arange(0, BN)[None, :]
        is_seen = (key >= first_key[:, None]) & (key <= query[:, None])
        probs = tl.where(is_seen, tl.exp2(logits * (scale * LOG2_E) - log_total[:, None]), 0.0)
        grad_probs = _dot(
            grad_out, tl.trans(_load_values(v, theirs, BN, V, V_STRIDE, V_BLOCK)), None
        )
        grad_logits = probs * (grad_probs - overlap[:, None])
        grad_main = _dot(grad_logits, k_main, grad_main)
        if REST > 0:
            grad_rest = _dot(grad_logits, k_rest, grad_rest)

    _store(grad_main * scale, grad_q, mine, QK, 0)
    if REST > 0:
        _store(grad_rest * scale, grad_q, mine, QK, MAIN)


@triton.jit(do_not_specialize=SIZES)
def attention_keys_kernel(
    grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lse_by_head: tl.tensor,
    overlaps: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    documents: tl.tensor,
    edges: tl.tensor,
    tokens: tl.tensor,
    seq: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    QK: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Fill `grad_k`, `grad_v` or both for BM keys of one head, from all the heads that share it."""
    first, kv_head = tl.program_id(0) * BM, tl.program_id(1)
    key = tl.minimum(first + tl.arange(0, BM), tokens - 1)
    _, stop = _reach(key, documents, edges, seq, window)
    mine = first, tokens, kv_head, kv_heads
    values, grad_values = (
        _load_values(v, mine, BM, V, V_STRIDE, V_BLOCK),
        tl.zeros((BM, V_BLOCK), tl.float32),
    )
    k_main, grad_main = _load(k, mine, BM, QK, 0, MAIN), tl.zeros((BM, MAIN), tl.float32)
    if REST > 0:
        k_rest, grad_rest = _load(k, mine, BM, QK, MAIN, REST), tl.zeros((BM, REST), tl.float32)

    group, tiles = heads // kv_heads, (tl.max(stop, 0) - first + BN - 1) // BN
    for turn in loaded_range(0, group * tiles, 1):
        start, head = first + turn % tiles * BN, kv_head * group + turn // tiles
        theirs = start, tokens, head, heads
        q_main = _load(q, theirs, BN, QK, 0, MAIN)
        logits = _dot(k_main, tl.trans(q_main), None)
        if REST > 0:
            q_rest = _load(q, theirs, BN, QK, MAIN, REST)
            logits = _dot(k_rest, tl.trans(q_rest), logits)
        query = start + tl.arange(0, BN)
        at = head.to(tl.int64) * tokens + start + tl.arange(0, BN)
        log_total = tl.load(lse_by_head + at, mask=query < tokens, other=0.0)[None, :]
        overlap = tl.load(overlaps + at, mask=query < tokens, other=0.0)[None, :]
        is_seen = (query[None, :] >= key[:, None]) & (query[None, :] < stop[:, None])
        probs = tl.where(is_seen, tl.exp2(logits * (scale * LOG2_E) - log_total), 0.0)
        grad_out = _load(grad, theirs, BN, V, 0, V_BLOCK)
        if grad_v is not None:
            grad_values = _dot(probs, grad_out, grad_values)
        if grad_k is not None:
            grad_logits = probs * (_dot(values, tl.trans(grad_out), None) - overlap)
            grad_main = _dot(grad_logits, q_main, grad_main)
            if REST > 0:
                grad_rest = _dot(grad_logits, q_rest, grad_rest)

    if grad_v is not None:
        _store(grad_values, grad_v, mine, V, 0)
    if grad_k is not None:
        _store(grad_main * scale, grad_k, mine, QK, 0)
        if REST > 0:
            _store(grad_rest * scale, grad_k, mine, QK, MAIN)
