"""Causal attention with grouped queries, sinks, sliding windows and document masks.

A sink is one more logit in each head's softmax. Flash kernels drop the gradient of their
log-sum-exp, so rescaling their output under autograd gives wrong query and key gradients. Here
the sink is folded into the output and the log-sum-exp, and the unmodified backward kernel,
given those, is exact.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.attention import cudnn, flash, flash_release
from titanlite.ops.attention.flash import Mask
from titanlite.ops.backends import Kernels


def fits_flash(width: int) -> bool:
    """Whether FlashAttention-2 has a backward for such heads on every card."""
    return width <= 192 or 224 < width <= 256


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: Mask,
    scale: float,
    kernels: Kernels,
) -> Tensor:
    """Attend within each row. All tensors are [batch, seq, heads, width]; sinks are [heads]."""
    backend, window = _backend_and_window(q, mask, kernels)
    if _is_left_to_pytorch(q, v, sinks, mask.documents, window, backend):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)
    out, _ = attention_forward(q, k, v, sinks, mask.documents, window, scale, backend)
    return out


def attention_and_peaks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: Mask,
    scale: float,
    kernels: Kernels,
) -> tuple[Tensor, Tensor]:
    """Also return each head's largest log-sum-exp, at most log(keys) above its largest logit."""
    backend, window = _backend_and_window(q, mask, kernels)
    is_pytorchs = _is_left_to_pytorch(q, v, sinks, mask.documents, window, backend)
    if is_pytorchs and backend == "cpu_flash" and all(t.stride(-1) == 1 for t in (q, k, v)):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out, lse = torch_private.cpu_flash_forward(q, k, v, is_causal=True, scale=scale)
        return out.transpose(1, 2), lse.detach().amax((0, 2))  # This is PyTorch's own choice.
    out, lse = attention_forward(q, k, v, sinks, mask.documents, window, scale, backend)
    if is_pytorchs:
        out = attention(q, k, v, sinks, mask, scale, kernels)  # It gives no log-sum-exp.
    return out, lse.amax((0, 2))


def _backend_and_window(q: Tensor, mask: Mask, kernels: Kernels) -> tuple[str, int]:
    is_masked = mask.window or mask.documents is not None
    backend = (kernels.masked_attention if is_masked else "") or kernels.attention
    return backend, mask.window if mask.window < q.shape[1] else 0


def _is_left_to_pytorch(
    q: Tensor, v: Tensor, sinks: Tensor | None, documents: Tensor | None, window: int, backend: str
) -> bool:
    """On a GPU PyTorch may pick cuDNN, so it is asked only for heads that ours cannot take."""
    plain = sinks is None and not window and documents is None
    is_too_wide = backend != "matmul" and not fits_flash(q.shape[-1])
    return plain and q.shape[-1] == v.shape[-1] and (backend == "cpu_flash" or is_too_wide)


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, allowed: Tensor, scale: float
) -> Tensor:
    """Compute `attention` by plain autograd. `allowed` is [batch or 1, 1, queries, keys]."""
    grouped = q.unflatten(2, (k.shape[2], -1))
    logits = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k).flatten(1, 2).float() * scale
    logits = logits.masked_fill(~allowed, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.float()[:, None, None].expand(*logits.shape[:3], 1)], -1)
    probs = logits.softmax(-1)[..., : k.shape[1]].to(v.dtype).unflatten(1, (k.shape[2], -1))
    return torch.einsum("bhgqk,bkhd->bqhgd", probs, v).flatten(2, 3)


def has_widths(backend: str, qk_width: int, v_width: int) -> bool:
    """Whether a backend has kernels for such heads. The flash kernels take any, padded."""
    if backend == "triton":
        return qk_width <= 192 and v_width <= 128
    return backend != "cudnn" or cudnn.has_widths(qk_width, v_width)


def _widen(kernel: str, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> list[Tensor]:
    """Pad with zeros, which change nothing, to the one width that kernels need: a multiple of 8."""
    tensors = q, k, v, *others
    if kernel in flash_release.RELEASES and (q.shape[-1], v.shape[-1]) == flash_release.UNPADDED:
        return [t.contiguous() for t in tensors]
    width = math.ceil(max(t.shape[-1] for t in tensors) / 8) * 8
    return [
        t.contiguous() if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1]))
        for t in tensors
    ]


def _kernel_for(backend: str, q: Tensor, v: Tensor, mask: Mask) -> str:
    """A plug-in's heads and masks may differ from the config's. cuDNN takes no row of one token."""
    applies = has_widths(backend, q.shape[-1], v.shape[-1])
    suits_cudnn = q.shape[1] > 1 and not mask.window and mask.documents is None
    return backend if applies and (backend != "cudnn" or suits_cudnn) else "flash"


@torch.library.custom_op("titanlite::attention_forward", mutates_args=())
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    documents: Tensor | None,
    window: int,
    scale: float,
    implementation: str,
) -> tuple[Tensor, Tensor]:
    mask = Mask(window, documents)
    kernel = _kernel_for(implementation, q, v, mask)
    if kernel == "triton":
        from titanlite.ops.triton import attention as triton_attention

        return triton_attention.forward(q, k, v, sinks, mask, scale)
    if kernel == "cudnn":
        out, lse = cudnn.forward(q, k, v, scale)
    else:
        wide_q, wide_k, wide_v = _widen(kernel, q, k, v)
        out, lse = flash.forward(kernel, wide_q, wide_k, wide_v, mask, scale)
    out = out[..., : v.shape[-1]].contiguous()
    if sinks is not None:
        with_sink = torch.logaddexp(lse, sinks[:, None])
        out *= (lse - with_sink).exp().mT[..., None]
        lse = with_sink
    return out, lse.contiguous()


@torch.library.custom_op("titanlite::attention_backward", mutates_args=())
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    documents: Tensor | None,
    window: int,
    scale: float,
    implementation: str,
) -> list[Tensor]:
    mask = Mask(window, documents)
    kernel = _kernel_for(implementation, q, v, mask)
    if kernel == "triton":
        from titanlite.ops.triton import attention as triton_attention

        return triton_attention.backward(grad, q, k, v, out, lse, mask, scale)
    if kernel == "cudnn":
        grads = cudnn.backward(grad, q, k, v, out, lse, scale)
    else:
        wide_q, wide_k, wide_v, grad, out = _widen(kernel, q, k, v, grad, out)
        grads = flash.backward(kernel, grad, wide_q, wide_k, wide_v, out, lse, mask, scale)
    return [g[..., : t.shape[-1]].contiguous() for g, t in zip(grads, (q, k, v), strict=True)]


@attention_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, seq, heads, _width = q.shape
    out = q.new_empty(batch, seq, heads, v.shape[-1])
    return out, q.new_empty(batch, heads, seq, dtype=torch.float32)


@attention_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in (q, k, v)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, documents, *ctx.options = inputs
    out, lse = output
    ctx.save_for_backward(q, k, v, out, lse, documents, sinks)
    ctx.mark_non_differentiable(lse)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, documents, sinks = ctx.saved_tensors
    grads = attention_backward(grad, q, k, v, out, lse, documents, *ctx.options)
    grad_sinks = None
    _q, _k, _v, sinks_need_grad, *_rest = ctx.needs_input_grad
    if sinks is not None and sinks_need_grad:
        share = (sinks.float()[:, None] - lse).exp()
        overlap = (grad * out).sum(-1, dtype=torch.float32).mT
        grad_sinks = -(share * overlap).sum((0, 2)).to(sinks.dtype)
    return *grads, grad_sinks, None, None, None, None


attention_forward.register_autograd(_backward, setup_context=_save)
