"""The part of a possibly sharded tensor that this rank holds."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

# Private in 2.11 to 2.14. It is what torch.distributed.checkpoint places shards with.
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from titanlite.nn.decoder import Block
from titanlite.nn.init import Region, whole


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory. For use outside autograd."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def distribute(module: nn.Module, mesh: DeviceMesh, placement: Placement, *names: str) -> None:
    """Split the module's own parameters, or those named, over `mesh`. For the meta device."""
    for name, weight in list(module.named_parameters(recurse=False)):
        if name in names or not names:
            split = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(split, weight.requires_grad))


def unwrap_shards(block: Block) -> None:
    """Before each call, give the block's modules their split weights as plain tensors.

    The maths then stays free of DTensors, which cost time in each operator, and which PyTorch 2.13
    cannot compile under activation checkpointing.
    """
    split = [
        (module, names)
        for module in block.modules()
        if (
            names := [
                n for n, p in module.named_parameters(recurse=False) if isinstance(p, DTensor)
            ]
        )
    ]
    inner = block.run

    def run(*args: Any) -> Any:
        for module, names in split:
            vars(module)["shards"] = {name: getattr(module, name).to_local() for name in names}
        return inner(*args)

    if split:
        block.run = run


def locate(tensor: Tensor) -> tuple[Tensor, Region]:
    """This rank's shard, and where it lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return whole(tensor)
    sizes, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return local(tensor), tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))
