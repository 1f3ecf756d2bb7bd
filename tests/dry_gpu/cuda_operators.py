"""Operators that exist only on CUDA, written out from their documented layouts.

A pass shows that the caller agrees with this reading of them, and not that a card does.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MX_BLOCK = 32


class Mask(NamedTuple):
    causal: bool
    scale: float | None
    window_left: int | None = None


def _per_query_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], 1).float()


def _scores(q: Tensor, k: Tensor, mask: Mask) -> Tensor:
    """All tensors of attention are [batch, heads, seq, width] here."""
    scores = q.float() @ _per_query_head(k, q).mT * (mask.scale or q.shape[-1] ** -0.5)
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    hidden = (distance < 0) & mask.causal
    if mask.window_left is not None and mask.window_left >= 0:
        hidden |= distance > mask.window_left
    return scores.masked_fill(hidden, -math.inf)


def _attend(qkv: Sequence[Tensor], mask: Mask) -> list[Tensor]:
    q, k, v = qkv
    scores = _scores(q, k, mask)
    return [scores.softmax(-1) @ _per_query_head(v, q), scores.logsumexp(-1)]


def _attend_backward(tensors: Sequence[Tensor], mask: Mask) -> list[Tensor]:
    """As a flash kernel does it: from the given output and log-sum-exp, which may be padded."""
    grad, q, k, v, out, lse = (tensor.float() for tensor in tensors)
    probs = (_scores(q, k, mask) - lse.flatten(2)[..., : q.shape[2], None]).exp()
    grad_scores = probs * (grad @ _per_query_head(v, q).mT - (grad * out).sum(-1, keepdim=True))
    grad_scores *= mask.scale or q.shape[-1] ** -0.5
    shared = [grad_scores.mT @ q, probs.mT @ grad]
    return [
        grad_scores @ _per_query_head(k, q),
        *(each.unflatten(1, (k.shape[1], -1)).sum(2) for each in shared),
    ]


def _runs(offsets: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]


def _documents(offsets: Tensor) -> list[slice]:
    return [run for run in _runs(offsets.tolist()) if run.stop > run.start]


def _flash(*args: Any, scale: Any = None, window_size_left: Any = None, **_: Any) -> list[Tensor]:
    """Tensors are [batch, seq, heads, width], or [tokens, heads, width] with documents."""
    qkv, offsets, longest, mask = args[:3], args[3], args[5], Mask(args[8], scale, window_size_left)
    if offsets is None:
        out, lse = _attend([t.transpose(1, 2) for t in qkv], mask)
        return [out.transpose(1, 2), lse]
    assert (offsets.diff() <= longest).all(), "a document is longer than max_q"
    outs, lses = zip(
        *(_attend([t[None, d].transpose(1, 2) for t in qkv], mask) for d in _documents(offsets)),
        strict=True,
    )
    return [torch.cat(outs, 2)[0].transpose(0, 1), torch.cat(lses, 2)[0]]


def _flash_backward(
    *args: Any, scale: Any = None, window_size_left: Any = None, **_: Any
) -> list[Tensor]:
    tensors, lse, offsets, mask = (
        args[:5],
        args[5],
        args[6],
        Mask(args[11], scale, window_size_left),
    )
    if offsets is None:
        grads = _attend_backward([*(t.transpose(1, 2) for t in tensors), lse], mask)
        return [grad.transpose(1, 2) for grad in grads]
    parts = [
        _attend_backward([*(t[None, d].transpose(1, 2) for t in tensors), lse[None, :, d]], mask)
        for d in _documents(offsets)
    ]
    return [torch.cat(grads, 2)[0].transpose(0, 1) for grads in zip(*parts, strict=True)]


def _sdpa(causal_at: int, lse_multiple: int = 1) -> Callable[..., list[Tensor]]:
    """The three backends differ in where `is_causal` stands. Trailing defaults are not passed."""

    def forward(*args: Any, scale: float | None = None) -> list[Tensor]:
        out, lse = _attend(args[:3], Mask(any(args[causal_at : causal_at + 1]), scale))
        return [out, F.pad(lse, (0, -lse.shape[-1] % lse_multiple))]

    return forward


def _sdpa_backward(causal_at: int, out_at: int = 4) -> Callable[..., list[Tensor]]:
    def backward(*args: Any, scale: float | None = None) -> list[Tensor]:
        tensors = [*args[:4], *args[out_at : out_at + 2]]
        return _attend_backward(tensors, Mask(any(args[causal_at : causal_at + 1]), scale))

    return backward


def _rms_norm(x: Tensor, _: Any, weight: Tensor, eps: float) -> list[Tensor]:
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return [x * scale * weight, scale]


def _rms_norm_backward(
    grad: Tensor, x: Tensor, _: Any, scale: Tensor, weight: Tensor, wanted: list[bool]
) -> list[Tensor]:
    normed, weighted = x * scale, grad.float() * weight
    grad_x = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * scale
    return [grad_x, (grad * normed).flatten(0, -2).sum(0)]


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor, *_: Any, **__: Any) -> Tensor:
    """Rows past the last offset are NaN, since a card may leave anything there."""
    groups, a, b = _runs([0, *offs.tolist()]), a.float(), b.float()
    if b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    out = a.new_full((len(a), b.shape[2]), math.nan)
    for index, group in enumerate(groups):
        out[group] = a[group] @ b[index]
    return out


def _times_mx_scales(data: Tensor, scales: Tensor) -> Tensor:
    """`data` is [rows, contracted]. Its scales lie in cuBLAS's tiles of 128 rows and 4 blocks."""
    row = torch.arange(len(data))[:, None]
    block = torch.arange(data.shape[1]) // MX_BLOCK
    tile = row // 128 * math.ceil(data.shape[1] / (4 * MX_BLOCK)) + block // 4
    place = 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4
    return data.float() * scales.flatten().float()[place]


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *_: Any, **__: Any
) -> Tensor:
    if scale_a.dtype == torch.float32:
        return (a.float() * scale_a) @ (b.float() * scale_b)
    return _times_mx_scales(a, scale_a) @ _times_mx_scales(b.T, scale_b).T


def _scaled_grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, *_: Any, **__: Any
) -> Tensor:
    if scale_a.dtype != torch.float32:
        return _mx_grouped_mm(a, b, scale_a.flatten(), scale_b, offs)
    if b.dim() == 3:
        return _grouped_mm(a.float() * scale_a[:, None], b.float() * scale_b[:, None], offs)
    groups = len(offs)
    return _grouped_mm(a, b, offs) * scale_a.view(groups, -1, 1) * scale_b.view(groups, 1, -1)


def _mx_grouped_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor) -> Tensor:
    """Each group's scales are tiled on their own, and follow the last group's."""

    def scale_count(data: Tensor) -> int:
        return 512 * math.ceil(len(data) / 128) * math.ceil(data.shape[1] / (4 * MX_BLOCK))

    products = []
    for index, group in enumerate(_runs([0, *offs.tolist()])):
        if b.dim() == 3:
            left = a[group]
            products.append(_scaled_mm(left, b[index], scale_a, scale_b[index]))
        else:
            left = a[:, group]
            products.append(_scaled_mm(left, b[group], scale_a, scale_b))
            scale_b = scale_b.flatten()[scale_count(b[group].T) :]
        scale_a = scale_a[scale_count(left) :]
    if b.dim() == 2:
        return torch.stack(products)
    return F.pad(torch.cat(products), (0, 0, 0, len(a) - int(offs[-1])), value=math.nan)


def _embedding_bag(*args: Any, **kwargs: Any) -> Any:
    """Its other results have another shape on a CPU, and only its backward reads them."""
    return torch.ops.aten._embedding_bag(*args, **kwargs)[:1]


WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_flash_attention": _sdpa(causal_at=4),
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward(causal_at=11),
    "_scaled_dot_product_cudnn_attention": _sdpa(causal_at=6),
    "_scaled_dot_product_cudnn_attention_backward": _sdpa_backward(causal_at=14),
    "_scaled_dot_product_efficient_attention": _sdpa(causal_at=6, lse_multiple=32),
    "_scaled_dot_product_efficient_attention_backward": _sdpa_backward(causal_at=11, out_at=5),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": _scaled_mm,
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
}
