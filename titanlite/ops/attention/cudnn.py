"""cuDNN's attention, which uses the instructions of Hopper and Blackwell as FlashAttention-2 cannot.

Tensors are [batch, seq, heads, width], and the log-sum-exp is [batch, heads, seq]. The backward
adds in no fixed order.
"""

import torch
from torch import Tensor

from titanlite import torch_private


def has_widths(qk_width: int, v_width: int) -> bool:
    """Whether every release of cuDNN that PyTorch comes with has a backward for such heads."""
    is_narrow = all(width <= 128 and width % 8 == 0 for width in (qk_width, v_width))
    return is_narrow or (qk_width, v_width) == (192, 128)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    # cuDNN's backward wants the output and its gradient in one layout.
    return [each.contiguous().transpose(1, 2) for each in tensors]


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch_private.cudnn_attention_forward(
        *_by_head(q, k, v), attn_bias=None, compute_log_sumexp=True, is_causal=True, scale=scale
    )
    return out.transpose(1, 2), lse.flatten(2)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> list[Tensor]:
    no_dropout = q.new_empty((), dtype=torch.int64)
    grads = torch_private.cudnn_attention_backward(
        *_by_head(grad, q, k, v, out),
        logsumexp=lse.contiguous()[..., None],
        philox_seed=no_dropout,
        philox_offset=no_dropout,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.shape[1],
        max_k=k.shape[1],
        dropout_p=0.0,
        is_causal=True,
        scale=scale,
    )
    return [each.transpose(1, 2) for each in grads]
