"""Tensor parallelism with sequence parallelism.

Between modules each rank holds a run of the tokens. Attention and the feed-forwards gather the
tokens, compute with a share of the heads or of the width, and scatter the sums. All else, the
routers and the loss included, works on the rank's own tokens with whole weights.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from titanlite.nn.attention import Attention
from titanlite.nn.decoder import Decoder
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.layers import Body, Linear
from titanlite.ops.remake import Cheap
from titanlite.parallel.collectives import Group, gather_sequence, scatter_sequence
from titanlite.parallel.shards import distribute, local
from titanlite.parallel.world import World

# Latent attention's bottlenecks are not split: every head reads all of them.
BY_OUTPUT = ("wq", "wq_b", "wk", "wv", "wkv_b", "w1", "w3")
BY_INPUT = ("wo", "w2")


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    for block in model.blocks.values():
        for module in block.modules():
            if not isinstance(module, Attention | FeedForward):
                continue
            module.through = Split(Group.of(mesh))
            distribute(module, mesh, Shard(0), "sinks")
            for name, child in module.named_children():
                if name in BY_OUTPUT:
                    distribute(child, mesh, Shard(0), "weight", "bias", "weight_lora_b")
                elif name in BY_INPUT:
                    distribute(child, mesh, Shard(1), "weight", "weight_lora_a")


@dataclass(frozen=True)
class Split:
    group: Group

    def __call__(self, x: Tensor, body: Body, last: Linear, cheap: Cheap) -> Tensor:
        # Kept for backward, the gathered tokens would not shrink with the degree.
        part = cheap(
            lambda x: gather_sequence(x, self.group),
            [x],
            lambda tokens: body(tokens, lambda inner: last.product(inner, None)),
        )
        out = scatter_sequence(part, self.group)
        return out if last.bias is None else out + last.bias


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
