"""A cross-entropy that turns a block of fp32 logits into its gradient, in the same memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from titanlite.ops.loss import BlockLoss
from titanlite.ops.triton import launch


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    z_coeff: tl.tensor,
    peaks: tl.tensor,
    N: tl.constexpr,
    BN: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * N
    label = tl.load(labels + row)
    top, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, N, BN):
        columns = first + tl.arange(0, BN)
        values = tl.load(logits + columns, mask=columns < N, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top), 0)
        top = new_top
    lse = top + tl.log(total)
    # A label outside the vocabulary gives a NaN loss, and reads no other row.
    picked = tl.load(logits + label, mask=(label >= 0) & (label < N), other=float("nan"))
    tl.store(losses + row, lse - picked)
    if peaks is not None:
        tl.store(peaks + row, top)
    if grad is not None:
        for first in range(0, N, BN):
            columns = first + tl.arange(0, BN)
            probs = tl.exp(tl.load(logits + columns, mask=columns < N, other=0.0) - lse)
            if z_coeff is not None:
                probs *= 1 + 2 * z_coeff * lse
            # A 16-bit gradient lands on logits that other threads read. They must have done so.
            tl.debug_barrier()
            tl.store(
                grad + row * grad_stride + columns,
                tl.where(columns == label, probs - 1, probs),
                mask=columns < N,
            )


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    dtype: torch.dtype,
    need_grad: bool,
    z_coeff: float = 0.0,
    need_peaks: bool = False,
) -> BlockLoss:
    rows, width = logits.shape
    losses, grad = logits.new_empty(rows), logits.view(dtype)[:, :width]
    peaks = logits.new_empty(rows) if need_peaks else None
    arguments = logits, labels.contiguous(), losses, grad if need_grad else None, grad.stride(0)
    constants = {"N": width, "BN": min(4096, triton.next_power_of_2(width)), "num_warps": 8}
    launch.run(cross_entropy_kernel, (rows,), (*arguments, z_coeff or None, peaks), constants)
    return losses, grad, peaks
