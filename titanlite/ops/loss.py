"""The output projection and its cross-entropy, in row blocks, so that full logits never exist.

Forward turns each block of logits into both gradients while it has them. Backward only scales.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.ops.backends import Kernels
from titanlite.ops.compiler import fused
from titanlite.ops.matmul import add_mm_fp32, mm_fp32
from titanlite.ops.tiling import blocks

IGNORE = -100
"""A label that adds nothing to the loss."""


class Loss(NamedTuple):
    """Only the first has a gradient."""

    total: Tensor
    """`scale` times the summed cross-entropy, in fp32."""
    by_token: Tensor
    """Each token's cross-entropy, or 0 if it does not count."""
    z: Tensor | None
    """With a `z_coeff`: the squared log-sum-exps, summed and scaled alike. A backward pass from
    `total` minimises `z_coeff` times it."""
    peak: Tensor | None
    """The largest logit, if it was asked for."""


def linear_loss(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    scale: float | Tensor,
    kernels: Kernels,
    z_coeff: float = 0.0,
    need_peak: bool = False,
) -> Loss:
    """Return the cross-entropy of `x @ weight.T`."""
    if kernels.loss == "reference":
        return reference_loss(x, weight, labels, scale, z_coeff)
    # Inside a Function grad mode is always off, and needs_input_grad ignores no_grad.
    needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight)]
    return Loss(*_LinearLoss.apply(x, weight, labels, scale, kernels, z_coeff, need_peak, *needs))


def reference_loss(
    x: Tensor, weight: Tensor, labels: Tensor, scale: float | Tensor, z_coeff: float = 0.0
) -> Loss:
    logits = x.float() @ weight.float().T
    by_token, z = F.cross_entropy(logits, labels, reduction="none"), None
    total = scale * by_token.sum()
    if z_coeff:
        z = scale * (logits.logsumexp(-1).square() * (labels != IGNORE)).sum()
        total, z = total + z_coeff * (z - z.detach()), z.detach()
    return Loss(total, by_token.detach(), z, logits.detach().amax())


BlockLoss = tuple[Tensor, Tensor, Tensor | None]
"""Each row's loss, the logits' gradient and, if it is needed, each row's largest logit."""


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    dtype: torch.dtype,
    need_grad: bool,
    z_coeff: float = 0.0,
    need_peaks: bool = False,
) -> BlockLoss:
    """The gradient is in `dtype`. The fp32 `logits` are overwritten.

    It includes the gradient of `z_coeff` times the squared log-sum-exp.
    """
    peaks = logits.amax(-1) if need_peaks else None
    picked_logit = logits.gather(1, labels[:, None]) if z_coeff else None
    log_probs = torch.log_softmax(logits, -1, out=logits)
    picked = log_probs.gather(1, labels[:, None])
    if not need_grad:
        return -picked[:, 0], logits, peaks
    grad = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
    of_label = picked.expm1()
    if picked_logit is None:
        torch.exp(log_probs, out=grad)
    else:
        of_z = 2 * z_coeff * (picked_logit - picked)
        torch.mul(log_probs.exp_(), 1 + of_z, out=grad)
        of_label += of_z * picked.exp()
    return -picked[:, 0], grad.scatter_(1, labels[:, None], of_label.to(dtype)), peaks


def fusable_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    dtype: torch.dtype,
    need_grad: bool,
    z_coeff: float = 0.0,
    need_peaks: bool = False,
) -> BlockLoss:
    """Compute `cross_entropy` without in-place steps, so that torch.compile can fuse it."""
    lse = logits.logsumexp(-1, keepdim=True)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    probs = (logits - lse).exp()
    if z_coeff:
        probs = probs * (1 + 2 * z_coeff * lse)
    grad = (probs - is_label.float()).to(dtype) if need_grad else logits
    peaks = logits.amax(-1) if need_peaks else None
    return (lse - logits.gather(1, labels[:, None]))[:, 0], grad, peaks


def loss_and_gradients(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    kernels: Kernels,
    z_coeff: float,
    need_peak: bool,
    need_x: bool,
    need_weight: bool,
) -> tuple[Loss, Tensor | None, Tensor | None]:
    """Return the loss at a scale of 1, and the gradients for `x` and, in fp32, for `weight`."""
    counted = labels != IGNORE
    targets = labels.masked_fill(~counted, 0)
    losses = x.new_empty(len(x), dtype=torch.float32)
    picked = torch.empty_like(losses) if z_coeff else None
    grad_x = x.new_empty(x.shape) if need_x else None
    grad_weight = None
    training = need_x or need_weight
    block_loss: Callable[..., BlockLoss] = cross_entropy
    if kernels.loss == "triton":
        from titanlite.ops.triton import loss

        block_loss = loss.cross_entropy
    elif kernels.loss_compiler and training:
        block_loss = fused(fusable_cross_entropy, kernels.loss_compiler)
    parts = blocks(len(x), 4 * len(weight), kernels.workspace)
    buffer = losses.new_empty(parts[0].stop, len(weight))
    peaks = []
    for rows in parts:
        logits = mm_fp32(x[rows], weight.T, out=buffer[: rows.stop - rows.start])
        if picked is not None:
            picked[rows] = logits.gather(1, targets[rows, None])[:, 0]
        losses[rows], grad, of_rows = block_loss(
            logits, targets[rows], x.dtype, training, z_coeff, need_peak
        )
        peaks += [] if of_rows is None else [of_rows]
        if grad_x is not None:
            torch.mul(grad @ weight, counted[rows, None], out=grad_x[rows])
        if need_weight and grad_weight is None:
            grad_weight = mm_fp32(grad.T, x[rows] * counted[rows, None])
        elif grad_weight is not None:
            add_mm_fp32(grad_weight, grad.T, x[rows] * counted[rows, None])
        del grad
    # A row's loss is its log-sum-exp less its label's logit.
    z = None if picked is None else (losses + picked).masked_fill_(~counted, 0).square_().sum()
    losses.masked_fill_(~counted, 0)
    peak = torch.cat(peaks).amax() if peaks else None
    return Loss(losses.sum(), losses, z, peak), grad_x, grad_weight


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        scale: float | Tensor,
        kernels: Kernels,
        z_coeff: float,
        *needs: bool,
    ) -> tuple[Tensor | None, ...]:
        (total, by_token, z, peak), grad_x, grad_weight = loss_and_gradients(
            x, weight, labels, kernels, z_coeff, *needs
        )
        ctx.save_for_backward(grad_x, None if grad_weight is None else grad_weight.to(weight.dtype))
        ctx.scale = scale
        others = by_token, None if z is None else z * scale, peak
        ctx.mark_non_differentiable(*(each for each in others if each is not None))
        ctx.set_materialize_grads(False)
        return total * scale, *others

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        # As a vector the fp32 factor is not rounded to the gradients' dtype before it is applied.
        factor = (grad * ctx.scale).reshape(1)
        # Scaling in place saves a copy of the weight's size. Autograd then refuses a second backward.
        grads = [None if saved is None else saved.mul_(factor) for saved in ctx.saved_tensors]
        return *grads, None, None, None, None, None, None, None
