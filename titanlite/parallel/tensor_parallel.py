"""Tensor parallelism with sequence parallelism.

Between modules each rank holds a run of the tokens. Attention and the feed-forwards gather the
tokens, compute with a share of the heads or of the width, and scatter the sums. All else, the
routers and the loss included, works on the rank's own tokens with whole weights.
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
from titanlite.nn.context import ForwardContext, Outputs
from titanlite.nn.decoder import Decoder
from titanlite.nn.sharding import sharding_of
from titanlite.parallel.collectives import Group, gather_sequence, scatter_sequence
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import distribute, local
from titanlite.transforms.wrap import wrap


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, adds_in_rank_order: bool) -> None:
    """The layout has been checked against each part's `sharding`."""
    group = Group.of(mesh)._replace(adds_in_rank_order=adds_in_rank_order)
    for block in model.blocks.values():
        for part in (block.attention, block.moe.shared_experts if block.is_moe else block.ffn):
            if part is not None and sharding_of(type(part)).by_input:
                _split(part, mesh, group)


def _split(part: Any, mesh: DeviceMesh, group: Group) -> None:
    sharding = sharding_of(type(part))
    if sharding.by_output:
        distribute(part, mesh, Shard(0), *sharding.by_output)
    for name, child in part.named_children():
        if name in sharding.by_output:
            _check_divides(part, name, len(child.weight), group)
            distribute(child, mesh, Shard(0), "weight", "bias", "weight_lora_b")
    last = part.get_submodule(sharding.by_input)
    distribute(last, mesh, Shard(1), "weight", "weight_lora_a")
    # Its bias is added once, after the ranks' results are summed. `LocalWeights` holds it back.
    last.defers_bias = last.bias is not None
    part.gather_tokens = functools.partial(gather_sequence, group=group)
    wrap(part, functools.partial(_sequence_parallel, part, last, group))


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
    if outputs.stats and not part.sharding.split_losses:
        raise UserError(
            f"{type(part).__name__} adds {min(outputs.stats)!r}, and each tensor-parallel rank would "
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
