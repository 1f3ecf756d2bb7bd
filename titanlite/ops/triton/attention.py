"""Attention on our own kernels, which take documents, windows and sinks with no padded head.

Tensors are [batch, seq, heads, width], and the log-sum-exp is [batch, heads, seq].
"""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from titanlite.ops.attention.flash import Mask
from titanlite.ops.triton import attention_kernels as kernels
from titanlite.ops.triton import launch

NARROWEST_DOT = 16
WIDEST_IN_ONE_PASS = 128
"""With wider keys, the sums of both gradients would not fit a program's registers."""


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    batch, seq, heads, _ = q.shape
    out = q.new_empty(batch, seq, heads, v.shape[-1])
    lse = q.new_empty(batch, heads, seq, dtype=torch.float32)
    v = _evenly_spaced(v)
    tensors = *launch.contiguous(q, k), v, *launch.contiguous(sinks), out, lse
    _run("forward", kernels.attention_forward_kernel, heads, tensors, q, v, mask, scale)
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    scale: float,
) -> list[Tensor]:
    v = _evenly_spaced(v)
    inputs = *launch.contiguous(grad, q, k), v
    grad_q, grad_k, grad_v = (each.new_empty(each.shape) for each in (q, k, v))
    by_head = lse.new_empty(lse.numel()), lse.new_empty(lse.numel())
    tensors = *inputs, *launch.contiguous(out, lse), grad_q, *by_head
    _run("queries", kernels.attention_queries_kernel, q.shape[2], tensors, q, v, mask, scale)
    passes: list[tuple[Tensor | None, ...]] = [(grad_k, grad_v)]
    if k.shape[-1] > WIDEST_IN_ONE_PASS:
        passes = [(grad_k, None), (None, grad_v)]
    for results in passes:
        tensors = *inputs, *by_head, *results
        _run("keys", kernels.attention_keys_kernel, k.shape[2], tensors, q, v, mask, scale)
    return [grad_q, grad_k, grad_v]


def _evenly_spaced(v: Tensor) -> Tensor:
    """Copy `v` unless it is a slice of a contiguous tensor's last dimension."""
    (_, seq, heads, width), step = v.shape, v.stride(2)
    is_slice = step >= width and v.stride() == (seq * heads * step, heads * step, step, 1)
    return v if is_slice else v.contiguous()


def _run(
    name: str,
    kernel: Any,
    grid_heads: int,
    tensors: tuple[Tensor | None, ...],
    q: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float,
) -> None:
    (batch, seq, heads, width), (kv_heads, v_width) = q.shape, v.shape[2:]
    main = max(NARROWEST_DOT, next_power_of_2(width + 1) // 2)
    constants = {
        "QK": width,
        "MAIN": main,
        "REST": _block(width - main) if width > main else 0,
        "V": v_width,
        "V_STRIDE": v_width if v.is_contiguous() else v.stride(2),
        "V_BLOCK": _block(v_width),
        **launch.attention_tile(name, max(width, v_width), q),
    }
    edges = 0 if mask.documents is None else len(mask.documents)
    sizes = edges, batch * seq, seq, mask.window or seq, heads, kv_heads
    grid = cdiv(batch * seq, constants["BM"]), grid_heads
    launch.run(kernel, grid, (*tensors, mask.documents, *sizes, scale), constants)


def _block(width: int) -> int:
    return max(NARROWEST_DOT, next_power_of_2(width))
