"""What every forward pass measures of its rows and layers, since a spike is known only afterwards."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.nn.attention import CausalAttention
from titanlite.nn.context import ATTENTION_PEAK, RESIDUAL_NORMS, ForwardContext, Inputs, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.ops.attention.causal import fits_flash
from titanlite.parallel.mesh import World
from titanlite.transforms.wrap import wrap


def attach_probes(model: Decoder, on_gpu: bool) -> None:
    """Call this before compiling, so that a residual's norm is taken as the residual is written."""
    for block in model.blocks.values():
        wrap(block, _measuring_residual)
        for attend in (each for each in block.modules() if isinstance(each, CausalAttention)):
            # The kernels for other widths give no log-sum-exp.
            attend.reports_peaks = not on_gpu or fits_flash(attend.config.head_dim)
    if model.output is not None:
        model.output.reports_peak = True


def _measuring_residual(
    forward: Callable[..., Tensor], x: Tensor, context: ForwardContext
) -> Tensor:
    out = forward(x, context)
    if torch.is_grad_enabled():
        norms = torch.linalg.vector_norm(out.detach(), dim=-1, dtype=torch.float32)
        context.outputs.add_stat(RESIDUAL_NORMS, norms)
    return out


def row_losses(microbatches: Sequence[Inputs], world: World) -> Tensor:
    """Return this rank's share of the summed loss of each of the step's rows."""
    found = [each.context.outputs.token_losses for each in microbatches]
    size = world.layout.data, len(microbatches) * len(microbatches[0].tokens)
    losses = torch.zeros(size, dtype=torch.float64, device=world.device)
    if mine := [each for each in found if each is not None]:
        for by_token, place in zip(mine, losses[world.data_rank].chunk(len(mine)), strict=True):
            torch.sum(by_token, 1, dtype=torch.float64, out=place)
    return losses.flatten()


def residual_squares(outputs: Sequence[Outputs], model: Decoder) -> Tensor:
    """Return this rank's share of each layer's sum of squares."""
    keys = [f"{layer}/{RESIDUAL_NORMS}" for layer in model.blocks]
    norms = torch.cat([each.stats[key].flatten() for key in keys for each in outputs])
    squares = torch.linalg.vector_norm(
        norms.view(len(keys), -1), dim=1, dtype=torch.float64
    ).square()
    return _in_order(dict(zip(model.blocks, squares, strict=True)), model.config.n_blocks, 0)


def peaks(outputs: Sequence[Outputs], model: Decoder, world: World) -> Tensor:
    """Return, on every rank, each layer's largest log-sum-exp and then the largest output logit.

    One that is unknown is -inf, and NaN becomes inf.
    """
    layers, first = model.config.n_blocks, outputs[0]
    keys = {layer: f"{layer}/{ATTENTION_PEAK}" for layer in model.blocks}
    found = {n: [each.stats[k] for each in outputs] for n, k in keys.items() if k in first.stats}
    mine: dict[int, Tensor] = {}
    for heads in dict.fromkeys(len(each[0]) for each in found.values()):
        alike = [layer for layer, each in found.items() if len(each[0]) == heads]
        stacked = torch.stack([each for layer in alike for each in found[layer]])
        mine |= dict(zip(alike, stacked.view(len(alike), -1).amax(1), strict=True))
    if logits := [each.logit_peak for each in outputs if each.logit_peak is not None]:
        mine[layers] = torch.stack(logits).amax()
    if not mine:
        mine[layers] = torch.full((), -torch.inf, device=world.device)
    largest = _in_order(mine, layers + 1, -torch.inf).double()
    largest.nan_to_num_(torch.inf, torch.inf, -torch.inf)
    if world.layout.ranks > 1:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest


def _in_order(values: dict[int, Tensor], count: int, absent: float) -> Tensor:
    filler = torch.full_like(next(iter(values.values())), absent)
    return torch.stack([values.get(number, filler) for number in range(count)])
