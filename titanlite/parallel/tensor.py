"""Tensor parallelism with sequence parallelism.

Between modules each rank holds a run of the tokens. Attention and the feed-forwards gather the
tokens, compute with a share of the heads or of the width, and scatter the sums. All else, the
routers and the loss included, works on the rank's own tokens with whole weights.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from titanlite.nn.attention import Attention
from titanlite.nn.decoder import Decoder
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.layers import Linear
from titanlite.nn.unit import Unit
from titanlite.parallel.collectives import Group, gather_sequence, scatter_sequence
from titanlite.parallel.shards import distribute, local
from titanlite.parallel.world import World

# Latent attention's bottlenecks are not split: every head reads all of them.
BY_OUTPUT = ("wq", "wq_b", "wk", "wv", "wkv_b", "w1", "w3")
BY_INPUT = ("wo", "w2")


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, recomputed: Collection[Unit]) -> None:
    """Checkpointing already frees the tokens that are gathered inside `recomputed`."""
    freed = {module for unit in recomputed for module in unit.modules()}
    for block in model.blocks.values():
        for module in block.modules():
            if not isinstance(module, Attention | FeedForward):
                continue
            module.through = Split(Group.of(mesh), regather=module not in freed)
            distribute(module, mesh, Shard(0), "sinks")
            for name, child in module.named_children():
                if name in BY_OUTPUT:
                    distribute(child, mesh, Shard(0), "weight", "bias", "weight_lora_b")
                elif name in BY_INPUT:
                    distribute(child, mesh, Shard(1), "weight", "weight_lora_a")


@dataclass(frozen=True)
class Split:
    group: Group
    regather: bool

    def __call__(self, x: Tensor, hidden: Callable[[Tensor], Tensor], last: Linear) -> Tensor:
        tokens = gather_sequence(x, self.group)
        inner = hidden(tokens)
        if self.regather and inner.requires_grad and not torch.compiler.is_compiling():
            self._free_until_backward(tokens.data, x.detach(), inner)
        out = scatter_sequence(last.product(inner, None), self.group)
        return out if last.bias is None else out + last.bias

    def _free_until_backward(self, tokens: Tensor, own: Tensor, after: Tensor) -> None:
        """The projections keep the gathered tokens, which would not shrink with the degree.

        As FSDP does with weights, free their memory now and gather into it again in backward.
        """
        held, size = [tokens, own], tokens.untyped_storage().nbytes()
        tokens.untyped_storage().resize_(0)

        def refill(_: Tensor) -> None:
            tokens, own = held
            held.clear()
            tokens.untyped_storage().resize_(size)
            tokens.copy_(gather_sequence(own, self.group))

        after.register_hook(refill)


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
