"""The part of a possibly sharded tensor that this rank holds."""

from torch import Tensor
from torch.distributed.tensor import DTensor

# Private in 2.11 to 2.13. It is what torch.distributed.checkpoint places shards with.
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from titanlite.nn.init import Region, whole


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory. For use outside autograd."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def locate(tensor: Tensor) -> tuple[Tensor, Region]:
    """This rank's shard, and where it lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return whole(tensor)
    sizes, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return local(tensor), tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))


def is_first_copy(tensor: Tensor) -> bool:
    """True on exactly one of the ranks that hold each shard, so a sum counts every value once."""
    if not isinstance(tensor, DTensor):
        return True
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=True)
    return all(index == 0 for index, placement in places if placement.is_replicate())
