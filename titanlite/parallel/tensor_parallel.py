"""Tensor parallelism with sequence parallelism.

Between modules each rank holds a run of the tokens. Attention and the feed-forwards gather the
tokens, compute with a share of the heads or of the width, and scatter the sums. All else, the
routers and the loss included, works on the rank's own tokens with whole weights.

In the built-in parts, the first and the last matmul run under those transfers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from titanlite.errors import UserError
from titanlite.nn.context import ATTENTION_PEAK, ForwardContext, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.layers import AllHeadsRmsNorm
from titanlite.nn.projections import is_plain
from titanlite.nn.sharding import declared, sharding_of
from titanlite.parallel.collectives import Group, gather_sequence, scatter_sequence
from titanlite.parallel.mesh import World
from titanlite.parallel.overlapped_linear import gather_and_project, project_and_scatter
from titanlite.parallel.shards import distribute, local
from titanlite.transforms.wrap import wrap


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, adds_in_rank_order: bool) -> list[bool]:
    """Return whether each part overlaps. The layout has been checked against their `sharding`."""
    overlaps = []
    group = Group.of(mesh)._replace(adds_in_rank_order=adds_in_rank_order)
    for block in model.blocks.values():
        for part in (block.attention, block.moe.shared_experts if block.is_moe else block.ffn):
            if part is not None and sharding_of(type(part)).by_input:
                overlaps.append(_split(part, mesh, group))
    return overlaps


def _split(part: Any, mesh: DeviceMesh, group: Group) -> bool:
    sharding = sharding_of(type(part))
    if sharding.by_output:
        distribute(part, mesh, Shard(0), *sharding.by_output)
    for name, child in part.named_children():
        if name in sharding.by_output:
            _check_divides(part, name, len(child.weight), group)
            distribute(child, mesh, Shard(0), "weight", "bias", "weight_lora_b")
        elif isinstance(child, AllHeadsRmsNorm):
            distribute(child, mesh, Shard(0), "weight")
            wrap(child, functools.partial(_mean_over_ranks, group), "mean_square")
    last = part.get_submodule(sharding.by_input)
    distribute(last, mesh, Shard(1), "weight", "weight_lora_a")
    # Its bias is added once, after the ranks' results are summed. `LocalWeights` holds it back.
    last.defers_bias = last.bias is not None
    layers: list[Any] = [
        last,
        *(getattr(part, name, None) for name in getattr(part, "projections", ())),
    ]
    are_plain_and_trained = all(is_plain(layer) and layer.weight.requires_grad for layer in layers)
    can_overlap = declared(type(part), "overlaps_transfers")
    if can_overlap and are_plain_and_trained and not group.adds_in_rank_order:
        wrap(part, functools.partial(_gather_and_project, group), "project")
        wrap(last, functools.partial(_project_and_scatter, last, group))
        if type(part) is FeedForward:
            wrap(part, _as_one_row)
        return True
    part.gather_tokens = functools.partial(gather_sequence, group=group)
    wrap(part, functools.partial(_sequence_parallel, part, last, group))
    return False


def _mean_over_ranks(group: Group, mean: Callable[..., Tensor], x: Tensor) -> Tensor:
    return gather_sequence(mean(x)[:, None], group).mean(1)


def _gather_and_project(
    group: Group, project: Callable[..., Any], x: Tensor, *layers: Any
) -> tuple[Tensor, ...]:
    if not all(map(is_plain, layers)):  # A hook has been added since.
        return project(gather_sequence(x, group), *layers)
    weights = [layer.weight for layer in layers]
    out = gather_and_project(x.contiguous(), weights, group.size, group.name)
    results = zip(out.split([len(weight) for weight in weights], -1), layers, strict=True)
    return tuple(each if layer.bias is None else each + layer.bias for each, layer in results)


def _project_and_scatter(
    last: Any, group: Group, _: Callable[..., Tensor], hidden: Tensor
) -> Tensor:
    out = project_and_scatter(hidden, last.weight, group.size, group.name)
    return out + last.deferred_bias if last.defers_bias else out


def _as_one_row(forward: Callable[..., Tensor], x: Tensor, context: ForwardContext) -> Tensor:
    """A feed-forward takes tokens in any order, and one row needs no copy to gather or scatter."""
    return forward(x.flatten(0, 1)[None], context).view_as(x)


def _check_divides(part: nn.Module, name: str, outputs: int, group: Group) -> None:
    if outputs % group.size:
        raise UserError(
            f"parallelism.tensor_parallel_degree = {group.size} does not divide the {outputs} "
            f"outputs of {type(part).__name__}.{name}. Change one of them."
        )


def _sequence_parallel(
    part: Any,
    last: Any,
    group: Group,
    forward: Callable[..., Tensor],
    x: Tensor,
    context: ForwardContext,
) -> Tensor:
    outputs = Outputs()
    out = forward(part.gather_tokens(x), dataclasses.replace(context, outputs=outputs))
    if (added := outputs.stats.keys() - {ATTENTION_PEAK}) and not part.sharding.split_losses:
        raise UserError(
            f"{type(part).__name__} adds {min(added)!r}, and each tensor-parallel rank would "
            "count it for all tokens. If it is a sum over the split width, declare split_losses."
        )
    context.outputs.add(outputs.take_losses(), outputs.stats)
    out = scatter_sequence(out, group)
    return out + last.deferred_bias if last.defers_bias else out


@torch.no_grad()
def sum_whole_gradients(model: Decoder, world: World) -> None:
    """A block's unsplit weights saw only this rank's tokens or heads. Add up their gradients."""
    grads = [weight.grad for weight in model.layers.parameters() if weight.grad is not None]
    gradients = [local(grad) for grad in grads if world.is_whole_in_tensor_group(grad)]
    if gradients and world.tensor_mesh is not None:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=world.tensor_mesh.get_group())
        for gradient, summed in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(summed.view_as(gradient))
