"""Attention kernels that return the log-sum-exp, and take it back for their backward.

Tensors are [batch, seq, heads, width], and the log-sum-exp is [batch, heads, seq].
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.attention import flash_release

TILE = 128
CUDA_KERNELS = ("flash", *flash_release.RELEASES)


class Mask(NamedTuple):
    """The limits on what a query may see, in addition to the causal one."""

    window: int
    """A query sees this many tokens, itself included. 0 means no limit."""
    documents: Tensor | None
    """The documents' int32 offsets in the flattened batch: 0, and then the end of each."""

    def allowed(self, q: Tensor, queries: slice, keys: slice) -> Tensor:
        """Return the mask as booleans, [batch or 1, 1, queries, keys]."""
        batch, seq = q.shape[:2]
        index = torch.arange(seq, device=q.device)
        distance = (index[queries, None] - index[keys])[None, None]
        allowed = (distance >= 0) & (distance < (self.window or seq))
        if self.documents is None:
            return allowed
        flat = torch.arange(batch * seq, device=q.device, dtype=torch.int32)
        owner = torch.searchsorted(self.documents, flat, right=True).view(batch, 1, seq)
        return allowed & (owner[..., queries, None] == owner[..., None, keys])


def forward(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    if kernel in CUDA_KERNELS:
        flash_release.activate(kernel)
        return _cuda_forward(q, k, v, mask, scale)
    outs, lses = [], []
    for queries, keys, bias in _tiles(kernel, q, mask):
        tile = [t.transpose(1, 2) for t in (q[:, queries], k[:, keys], v[:, keys])]
        if kernel == "cpu_flash":
            out, lse = torch_private.cpu_flash_forward(
                *tile, is_causal=bias is None, attn_mask=bias, scale=scale
            )
        else:
            out, lse = _matmul_forward(*tile, bias=bias, scale=scale)
        outs.append(out.transpose(1, 2))
        lses.append(lse)
    return (outs[0], lses[0]) if len(outs) == 1 else (torch.cat(outs, 1), torch.cat(lses, 2))


def backward(
    kernel: str,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    scale: float,
) -> list[Tensor]:
    if kernel in CUDA_KERNELS:
        flash_release.activate(kernel)
        return _cuda_backward(grad, q, k, v, out, lse, mask, scale)
    grad_qs: list[Tensor] = []
    for queries, keys, bias in _tiles(kernel, q, mask):
        parts = (grad[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries])
        tile = [*(t.transpose(1, 2) for t in parts), lse[..., queries]]
        if kernel == "cpu_flash":
            grads = torch_private.cpu_flash_backward(
                *tile, 0.0, bias is None, attn_mask=bias, scale=scale
            )
        else:
            grads = _matmul_backward(*tile, bias=bias, scale=scale)
        if bias is None:  # One tile covers the whole sequence.
            return [each.transpose(1, 2) for each in grads]
        if not grad_qs:
            grad_k, grad_v = (torch.zeros_like(t, dtype=torch.float32) for t in (k, v))
        grad_qs.append(grads[0].transpose(1, 2))
        grad_k[:, keys] += grads[1].transpose(1, 2)
        grad_v[:, keys] += grads[2].transpose(1, 2)
    grad_q = grad_qs[0] if len(grad_qs) == 1 else torch.cat(grad_qs, 1)
    return [grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)]


def _cuda_arguments(q: Tensor, mask: Mask, scale: float) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # These are the document offsets and the longest length, each for queries and for keys, then the
    # dropout rate and is_causal. No document is longer than a row.
    positional = (mask.documents, mask.documents, q.shape[1], q.shape[1], 0.0, True)
    return positional, {"scale": scale, "window_size_left": mask.window - 1, "window_size_right": 0}


def _cuda_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    positional, named = _cuda_arguments(q, mask, scale)
    if mask.documents is None:
        return torch_private.cuda_flash_forward(q, k, v, *positional, False, **named)[:2]
    packed = [t.flatten(0, 1) for t in (q, k, v)]
    out, lse = torch_private.cuda_flash_forward(*packed, *positional, False, **named)[:2]
    return out.unflatten(0, q.shape[:2]), lse.reshape(q.shape[2], *q.shape[:2]).transpose(0, 1)


def _cuda_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    scale: float,
) -> list[Tensor]:
    positional, named = _cuda_arguments(q, mask, scale)
    tensors = [grad, q, k, v, out]
    if mask.documents is not None:
        tensors, lse = [t.flatten(0, 1) for t in tensors], lse.transpose(0, 1).flatten(1)
    no_dropout = [q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)]
    grads = torch_private.cuda_flash_backward(
        *tensors, lse.contiguous(), *positional, *no_dropout, **named
    )
    return [g.reshape(t.shape) for g, t in zip(grads, (q, k, v), strict=True)]


def _tiles(kernel: str, q: Tensor, mask: Mask) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Yield runs of queries, the keys they reach, and the additive mask (None if just causal)."""
    seq = q.shape[1]
    if kernel == "cpu_flash" and not mask.window and mask.documents is None:
        yield slice(0, seq), slice(0, seq), None
        return
    for start in range(0, seq, TILE):
        queries = slice(start, min(start + TILE, seq))
        keys = slice(max(0, start - mask.window) if mask.window else 0, queries.stop)
        allowed = mask.allowed(q, queries, keys)
        yield queries, keys, q.new_zeros(allowed.shape).masked_fill_(~allowed, -torch.inf)


def _per_query_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv[:, :, None].expand(-1, -1, q.shape[1] // kv.shape[1], -1, -1).flatten(1, 2).float()


def _matmul_forward(*tile: Tensor, bias: Any, scale: float) -> tuple[Tensor, Tensor]:
    q, k, v = tile
    logits = q.float() @ _per_query_head(k, q).mT * scale + bias
    return (logits.softmax(-1) @ _per_query_head(v, q)).to(q.dtype), logits.logsumexp(-1)


def _matmul_backward(*tile: Tensor, bias: Any, scale: float) -> list[Tensor]:
    q_dtype = tile[1].dtype
    grad, q, k, v, out, lse = (t.float() for t in tile)
    keys = _per_query_head(k, q)
    probs = (q @ keys.mT * scale + bias - lse[..., None]).exp()
    grad_probs = grad @ _per_query_head(v, q).mT
    grad_logits = probs * (grad_probs - (grad * out).sum(-1, keepdim=True)) * scale
    grad_k, grad_v = (
        g.unflatten(1, (k.shape[1], -1)).sum(2) for g in (grad_logits.mT @ q, probs.mT @ grad)
    )
    return [(grad_logits @ keys).to(q_dtype), grad_k, grad_v]
