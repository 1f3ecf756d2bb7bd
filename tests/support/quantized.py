"""8-bit maths written out on torchao's quantisers, and a card that reads the hardware's layouts."""

import contextlib
import itertools
from unittest import mock

import torch
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.utils import from_blocked

from tests.support.operators import Descending, aten
from titanlite import torch_private
from titanlite.ops.swiglu import reference_swiglu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = ["tensorwise", "rowwise", "mxfp8"]
LINEAR_RECIPES = [*RECIPES, "rowwise_with_gw_hp"]


def converters(recipe):
    """Flags that convert the linears and the experts of a small job."""
    kind = "mx" if recipe == "mxfp8" else "float8"
    names = [f"quantize.{part}.{kind}" for part in ("linear", "grouped_mm")]
    return [
        "--model.args.moe_inter_dim=32",
        f"--model.converters={','.join(names)}",
        *(f"--{name}.recipe_name={recipe}" for name in names),
    ]


def torchao_quantize(x, recipe, dtype=E4M3):
    if recipe == "mxfp8":
        scale, data = to_mx(x.contiguous(), dtype, 32, ScaleCalculationMode.RCEIL)
        return data, scale
    by_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    options = by_row | {"round_scales_to_power_of_2": True} if recipe == "rowwise" else {}
    found = hp_tensor_to_float8_dynamic(x, dtype, None, **options)
    return found._data, found._scale


def rounded(x, recipe, dtype=E4M3):
    """What is left of `x` after it is quantised along its last dimension."""
    width = x.shape[-1]
    data, scale = torchao_quantize(torch.nn.functional.pad(x, (0, -width % 32)), recipe, dtype)
    factor = scale.float().repeat_interleave(32, -1) if recipe == "mxfp8" else 1 / scale
    return (data.float() * factor)[..., :width]


@torch.no_grad()
def looped_experts(x, ids, scores, w13, w2, b13, b2, grad, recipe, limit):
    """One expert at a time. Returns the output and the gradients of x, scores, w13, w2, b13, b2."""
    picks = {e: (ids == e).nonzero(as_tuple=True) for e in range(len(w13)) if (ids == e).any()}

    def each(parts):
        """Quantise every expert's operand. Tensorwise, they share one scale."""
        if recipe != "tensorwise":
            return {e: rounded(part, recipe) for e, part in parts.items()}
        joined = rounded(torch.cat([part.flatten() for part in parts.values()]), recipe)
        pieces = joined.split([part.numel() for part in parts.values()])
        return {e: p.view(parts[e].shape) for e, p in zip(parts, pieces, strict=True)}

    def times(rows, weight):
        return {e: part @ rounded(weight[e], recipe).T for e, part in each(rows).items()}

    def outer(left, right):
        left, right = (each({e: part.T for e, part in side.items()}) for side in (left, right))
        return {e: left[e] @ right[e].T for e in picks}

    xs, grads = ({e: t[tokens] for e, (tokens, _) in picks.items()} for t in (x, grad))
    gates = {e: scores[pick][:, None] for e, pick in picks.items()}
    pre, back = times(xs, w13), times(grads, w2.mT)
    weighted, grad_pre, grad_gates = {}, {}, {}
    for e in picks:
        weighted[e], pull_back = torch.func.vjp(
            lambda pre, gate: reference_swiglu(*pre.chunk(2, -1), limit) * gate,
            pre[e] + b13[e],
            gates[e],
        )
        grad_pre[e], grad_gates[e] = pull_back(back[e])
    outs, grad_xs = times(weighted, w2), times(grad_pre, w13.mT)
    grad_w13, grad_w2 = outer(grad_pre, xs), outer(grads, weighted)
    found = [torch.zeros_like(t) for t in (x, x, scores, w13, w2, b13, b2)]
    for e, pick in picks.items():
        found[0][pick[0]] += outs[e] + gates[e] * b2[e]
        found[1][pick[0]] += grad_xs[e]
        found[2][pick] = grad_gates[e][:, 0] + grads[e] @ b2[e]
        found[3][e], found[4][e] = grad_w13[e], grad_w2[e]
        found[5][e], found[6][e] = grad_pre[e].sum(0), (gates[e] * grads[e]).sum(0)
    return found


def _tiled(rows, width):
    return -(-rows // 128) * 128 * -(-width // 128) * 4


def _scaled(data, scale):
    """An operand [rows, contracted], times the flat scales that start at `scale[0]`."""
    rows, width = data.shape
    if scale.dtype == torch.float32:
        return data.float() * scale[:rows, None]
    tiles = scale[: _tiled(rows, width)].view(torch.uint8)
    factors = from_blocked(tiles, rows, width // 32).contiguous().view(scale.dtype).float()
    return data.float() * factors.repeat_interleave(32, 1)


def _scaled_mm(a, b, scale_a, scale_b, out_dtype):
    return (_scaled(a, scale_a.flatten()) @ _scaled(b.T, scale_b.flatten()).T).to(out_dtype)


def _scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype):
    """In fp32, so that it can be checked closely, and with NaN wherever a card may write nothing."""
    mx = scale_a.dtype != torch.float32
    out = torch.full((len(offs),) * (b.dim() == 2) + (len(a), b.shape[-1]), torch.nan)
    passed = [0, 0]  # Each group's scales follow those of the group before.
    for group, (start, stop) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        assert (stop - start) % (32 if mx else 16) == 0
        sides = [a[start:stop]] if b.dim() == 3 else [a[:, start:stop], b[start:stop].T]
        values = []
        for n, (side, scale) in enumerate(zip(sides, (scale_a, scale_b), strict=False)):
            values += [_scaled(side, scale.flatten()[passed[n] :])] if stop > start else []
            passed[n] += _tiled(*side.shape) if mx else len(side)
        if values and b.dim() == 3:
            out[start:stop] = values[0] @ _scaled(b[group].T, scale_b[group]).T
        elif values:
            out[group] = values[0] @ values[1].T
    return out


@contextlib.contextmanager
def software_card():
    with (
        mock.patch.object(torch_private, "scaled_mm", _scaled_mm),
        mock.patch.object(torch_private, "scaled_grouped_mm", _scaled_grouped_mm),
    ):
        yield


class Work(Descending):
    """The shape of each 8-bit copy that is made, and the number of matmuls."""

    MATMULS = (aten.mm, aten.addmm_, aten._grouped_mm, aten._scaled_mm, aten._scaled_grouped_mm)

    def __init__(self):
        super().__init__()
        self.copies, self.matmuls = [], 0

    def run(self, func, args, kwargs):
        out = func(*args, **kwargs)
        self.matmuls += func.overloadpacket in self.MATMULS
        if func.overloadpacket is aten._to_copy and out.dtype in (E4M3, E5M2):
            self.copies.append(tuple(out.shape))
        return out
