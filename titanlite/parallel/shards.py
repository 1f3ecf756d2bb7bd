"""The part of a possibly sharded tensor that this rank holds."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from titanlite import torch_private
from titanlite.nn.init import Region, whole


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard, which shares its memory. Use this outside autograd."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def distribute(module: nn.Module, mesh: DeviceMesh, placement: Placement, *names: str) -> None:
    """Split the module's own parameters, or those named, over `mesh`, on the meta device."""
    for name, weight in list(module.named_parameters(recurse=False)):
        if name in names or not names:
            split = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(split, weight.requires_grad))


def locate(tensor: Tensor) -> tuple[Tensor, Region]:
    """Return this rank's shard, and where it lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return whole(tensor)
    sizes, starts = torch_private.shard_size_and_offset(tensor)
    return local(tensor), tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))
