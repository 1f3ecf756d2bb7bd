"""Changes torchtitan 0.4.0 so that it runs on a released PyTorch, on a CPU, in fp32, or untuned.

Each change lasts for the rest of the process, which measures nothing else.
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.workloads import Setup
from titanlite.ops.attention.causal import attention, attention_forward
from titanlite.ops.attention.flash import Mask
from titanlite.ops.backends import pytorch_kernels


def allow_import() -> None:
    """Its config transforms import names that PyTorch 2.13 lacks. No model here uses one."""
    sys.modules["torchtitan.config.transform"] = mock.MagicMock()


def skip_flex_autotuning() -> None:
    """Take Inductor's default flex kernels for the card. The search for better takes minutes."""
    from torchtitan.models.common.attention import FlexInnerAttention

    options = FlexInnerAttention.inductor_configs
    options.update(max_autotune=False, coordinate_descent_tuning=False)
    FlexInnerAttention._compiled_flex_attn = torch.compile(
        flex_attention, fullgraph=True, options=options
    )


def flash_attention(seq_len: int, window: int, setup: Setup) -> Callable[..., Tensor]:
    """Return titanlite's flash call in place of flex attention, which has no backward on a CPU."""
    kernels = pytorch_kernels(setup.device, setup.dtype)

    def forward(
        *qkv: Tensor, scale: float | None = None, out_transform: Any = None, **_: Any
    ) -> Tensor:
        q, k, v = (tensor.unflatten(0, (-1, seq_len)) for tensor in qkv)
        scale = scale or q.shape[-1] ** -0.5
        if out_transform is None:
            return attention(q, k, v, None, Mask(window, None), scale, kernels).flatten(0, 1)
        out, lse = attention_forward(q, k, v, None, None, window, scale, kernels.attention)
        return out_transform(out.flatten(0, 1), lse.mT.flatten(0, 1))

    return forward


def keep_experts_in_fp32(traced: bool) -> None:
    """Undo the experts' cast to bf16. If they are `traced`, also hide their matmul's dtype."""
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe import RoutedExperts

    # Each `.bfloat16()` becomes `.float()`. The compiler would ignore a patch of the method itself.
    for function in (RoutedExperts.forward, GroupedLinear._grouped_mm):
        names = tuple("float" if n == "bfloat16" else n for n in function.__code__.co_names)
        function.__code__ = function.__code__.replace(co_names=names)
    if traced:
        GroupedLinear._grouped_mm = lambda _, *, input_RI, weight_EOI, offsets_E: _grouped_mm(
            input_RI, weight_EOI.mT, offsets_E
        )


# The compiler refuses a grouped matmul in fp32, so the same kernel is hidden in a custom op.
@torch.library.custom_op("bench::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=ends)


@_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    groups = (len(ends),) if b.ndim == 2 else ()
    return a.new_empty(*groups, len(a), b.shape[-1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, ends = ctx.saved_tensors
    return _grouped_mm(grad, b.mT, ends), _grouped_mm(grad.T, a, ends).mT, None


_grouped_mm.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
