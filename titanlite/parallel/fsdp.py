"""FSDP2: a group for each block, and another for its experts or its dense feed-forward.

The inner group is held for the whole block, around whatever recomputes or compiles it. So no FSDP
hook fires during a recompute, where it would upset backward's prefetching, or inside a compiled
graph, which it would break.
"""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

from titanlite import torch_private
from titanlite.nn.block import Block
from titanlite.nn.decoder import Decoder
from titanlite.nn.mtp import MtpBlock
from titanlite.parallel.mesh import World
from titanlite.parallel.shards import local
from titanlite.transforms.recompute import main_ffn
from titanlite.transforms.wrap import wrap

log = logging.getLogger(__name__)


def apply_fsdp(
    model: Decoder,
    world: World,
    dtype: torch.dtype,
    reshard: bool,
    offload: bool,
    with_experts: bool,
) -> None:
    """Unless `with_experts`, the routed experts are left as they are."""
    left_out = (
        set() if with_experts else {p for each in experts_of(model) for p in each.parameters()}
    )
    shard: Any = functools.partial(
        fully_shard,
        mesh=world.fsdp_mesh,
        # Inputs are left alone: casting them would round the fp32 rotary tables.
        mp_policy=MixedPrecisionPolicy(
            dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
        offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
        reshard_after_forward=reshard,
        ignored_params=left_out,
    )
    groups: list[list[Any]] = []
    for block in model.blocks.values():
        inner = main_ffn(block)
        if block.is_moe and not with_experts:
            groups.append([shard(block)])
            continue
        if block.is_moe:
            mesh = world.expert_fsdp_mesh
            shard(inner, mesh=mesh, shard_placement_fn=functools.partial(_expert_placement, mesh))
        else:
            shard(inner)
        _hold_during(block, inner)
        groups.append([shard(block), inner])
    # An embedding that is used again stays in the root's group, which spans both of its uses.
    shard = functools.partial(shard, mesh=world.whole_fsdp_mesh)
    if model.tok_embeddings is not None and not model.config.reuses_embedding:
        groups.insert(0, [shard(model.tok_embeddings)])
    if model.output is not None and not model.config.tie_embeddings:
        # Backward starts here, so freeing the output's weight would only mean gathering it again.
        groups.append([shard(model.output, reshard_after_forward=False)])
        # FSDP's own gather would hold a second copy of it through the loss, where memory peaks.
        model.output.register_forward_pre_hook(_gather_now, prepend=True)
    shard(model, reshard_after_forward=False).set_modules_to_backward_prefetch(groups[-1])

    for module in model.modules():
        if isinstance(module, FSDPModule):
            # The loss is already divided by the global token count, so gradients are summed.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    for earlier, later in itertools.pairwise(groups):
        earlier[0].set_modules_to_forward_prefetch(later)
        # The inner group is told too, or it would guess from the order in which forward finished.
        for module in later:
            module.set_modules_to_backward_prefetch(earlier)
        if isinstance(later[0], MtpBlock):
            hook = functools.partial(_prefetch_only_if_run, later)
            earlier[0].register_forward_pre_hook(hook, prepend=True)


def _prefetch_only_if_run(mtp_groups: list[Any], block: Any, args: Any) -> None:
    """Validation skips multi-token prediction, and a later pass would take its stale gather."""
    _x, context = args
    block.set_modules_to_forward_prefetch(mtp_groups if context.ahead else [])


class SharedChunks(TorchFunctionMode):
    """FSDP cuts each weight into a piece for every rank, so start-up would slow with their number.

    On the meta device, pieces of one size can all be the same tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.chunk or len(args) != 2 or not args[0].is_meta or not args[0].numel():
            return func(*args, **kwargs)
        (whole, count), dim = args, kwargs.get("dim", 0)
        size = -(-whole.shape[dim] // count)
        full, rest = divmod(whole.shape[dim], size)
        pieces = [whole.narrow(dim, 0, size)] * full + [whole.narrow(dim, 0, rest)] * (rest > 0)
        return pieces + [whole.narrow(dim, 0, 0)] * (count - len(pieces))


def experts_of(model: Decoder) -> list[torch.nn.Module]:
    return [block.moe.experts for block in model.blocks.values() if block.is_moe]


def is_under_fsdp(weight: torch.Tensor) -> bool:
    return isinstance(weight, DTensor) and "shard" in (weight.device_mesh.mesh_dim_names or ())


def _hold_during(block: Block, inner: Any) -> None:
    """Move the inner group's hooks from its own call to the whole of the block's."""
    torch_private.remove_fsdp_forward_hooks(inner)
    inner.hold = _call
    register_fsdp_forward_method(inner, "hold")
    wrap(block, inner.hold)


def _gather_now(module: Any, _: Any) -> None:
    module.unshard()


def _call(forward: Callable[..., Any], *args: Any) -> Any:
    return forward(*args)


def prepare_microbatch(
    model: Decoder, is_last: bool, keeps_gathered: bool, keeps_gradients: bool, offload: bool
) -> None:
    """Put off the reductions and the freeing of kept weights until the step's last microbatch."""
    if not isinstance(model, FSDPModule):
        return
    if keeps_gradients:
        model.set_requires_gradient_sync(is_last)
    else:  # The sum over replicas. Under offloading, what waited for it would stay on the card.
        model.set_requires_all_reduce(is_last or offload)
    # Weights that forward does not free are all there at the peak anyway.
    for module in (model, model.output):
        if isinstance(module, FSDPModule):
            module.set_reshard_after_backward(is_last, recurse=keeps_gathered)


def reshard(model: Decoder) -> None:
    """Free the weights that a forward pass with no backward leaves gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _expert_placement(mesh: DeviceMesh, weight: torch.nn.Parameter) -> Shard | None:
    """If the ranks cannot take equally many experts, each takes a part of every one."""
    ranks = mesh["shard"].size()
    experts = len(local(weight))
    if experts % ranks and weight.shape[1] % ranks == 0:
        return Shard(1)
    if ranks >= 2 * experts:
        _warn_of_padding(experts, ranks)
    return None


@functools.cache
def _warn_of_padding(experts: int, ranks: int) -> None:
    log.warning(
        f"{ranks} ranks shard {experts} experts and do not divide their width, so gathered weights are "
        "mostly padding. Raise parallelism.data_parallel_replicate_degree to shard over fewer."
    )
