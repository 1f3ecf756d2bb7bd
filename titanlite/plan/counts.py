"""What one operator computes and sends.

FLOPs are keyed by "flops" or "flops in 8 bits". Traffic is keyed by a `Transfer`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite import torch_private
from titanlite.ops.delta_rule.gated import forward_flops
from titanlite.ops.experts.stages import Saved
from titanlite.parallel.experts.operators import held_by

FLOPS, FLOPS_8 = "flops", "flops in 8 bits"
OVERLAPPED_TENSOR = "tensor, overlapped"


class Transfer(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    """The group's ranks, or the two ends of a send."""
    all_to_all: bool = False

    def share_across_nodes(self, rank: int, gpus_per_node: int) -> float:
        """Return the least that must leave the node. A ring leaves it once for all its ranks there."""
        near = sum(other // gpus_per_node == rank // gpus_per_node for other in self.ranks)
        if near == len(self.ranks):
            return 0.0
        return (len(self.ranks) - near) / (len(self.ranks) - 1) if self.all_to_all else 1 / near


def is_counted_inside(custom_op: Any) -> bool:
    """Tensor parallelism's ops are plain matmuls within. `flops` knows the others from outside."""
    return custom_op.overloadpacket.__name__.startswith("overlapped_")


def flops(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], pairs: int) -> dict[str, int]:
    """Count matmuls and attention. Attention counts only the keys that a query can see."""
    name = func.overloadpacket.__name__
    if name in ("mm", "addmm", "addmm_", "_scaled_mm"):
        a, b = args[1:3] if name.startswith("addmm") else args[:2]
        return {FLOPS_8 if a.itemsize == 1 else FLOPS: 2 * a.numel() * b.shape[1]}
    if name == "merged_forward":
        return {FLOPS: 2 * args[0].numel() * sum(map(len, args[1]))}
    if name == "merged_input_gradient":
        return {FLOPS: 2 * args[0].numel() * args[1][0].shape[1]}
    if name in ("bmm", "baddbmm"):
        a, b = args[1:3] if name == "baddbmm" else args[:2]
        return {FLOPS: 2 * a.numel() * b.shape[2]}
    if name in ("trip_end", "trip_backward"):
        trip = held_by(args[1]).trip
        matmuls = 3
        if name == "trip_backward":
            matmuls = _in_backward(trip.task.wanted) + 2 * trip.repeats_projection
        return _experts(args[2][1], matmuls, pairs, trip.task.options.recipe)
    if name.startswith("delta_rule_"):
        passes, (_, k, v, *_) = (1, args) if name.endswith("forward") else (2, args[1])
        return {FLOPS: passes * forward_flops(v.shape[:3].numel(), k.shape[-1], v.shape[-1])}
    if not name.startswith(("_scaled_dot_product", "attention_", "experts_")):
        return {}
    names = (argument.name for argument in torch_private.schema_of(func).arguments)
    named = dict(zip(names, args, strict=False)) | dict(kwargs)
    passes = 2 if name.endswith("backward") else 1
    if name.startswith("_scaled_dot_product"):
        q, v = named["query"].transpose(1, 2), named["value"].transpose(1, 2)
        return {FLOPS: passes * _attention(q, v, 0)}
    if name.startswith("attention_"):
        if named["documents"] is not None:
            return {}  # The documents' lengths are not known, and a lower bound must not guess.
        return {FLOPS: passes * _attention(named["q"], named["v"], named["window"])}
    if name == "experts_forward":
        return _experts(named["w2"], 3, pairs, named["recipe"])
    return _experts(
        Saved(*named["saved"]).w2, _in_backward(named["wanted"]), pairs, named["recipe"]
    )


def _experts(w2: Tensor, matmuls: int, pairs: int, recipe: str) -> dict[str, int]:
    """`matmuls` are of w2's size."""
    return {FLOPS_8 if recipe else FLOPS: 2 * pairs * w2.shape[1:].numel() * matmuls}


def _in_backward(wanted: Sequence[str]) -> int:
    return 1 + sum({"x": 2, "w13": 2, "w2": 1}.get(name, 0) for name in wanted)


def _attention(q: Tensor, v: Tensor, window: int) -> int:
    batch, seq, heads, width = q.shape
    reach = window or seq
    return 2 * batch * heads * (width + v.shape[-1]) * (seq * reach - reach * (reach - 1) // 2)


def traffic(func: Any, args: Sequence[Any], purposes: Mapping[str, str]) -> dict[Transfer, int]:
    """Count the bytes that this rank sends to others, by ring algorithms.

    `purposes` says, by a group's name, what it is for, if that is a tensor split or a pipeline.
    """
    if func.namespace not in ("c10d", "_c10d_functional"):
        return {}
    name = func.overloadpacket.__name__
    if func.namespace == "c10d":
        handles = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
        group = dist.ProcessGroup.unbox(handles[0])
    elif isinstance(args[-1], str):
        group = torch_private.process_group_named(args[-1])
    else:
        return {}
    ranks = tuple(dist.get_process_group_ranks(group))
    others = len(ranks) - 1
    if name == "send":
        tensor, ends = args[0][0], (dist.get_rank(), ranks[args[2]])
        # Anything but [batch, seq, dim] is a greeting, which the stages exchange only once.
        return {Transfer("pipeline", ends): tensor.nbytes} if tensor.dim() == 3 else {}
    if name in ("allreduce_", "all_reduce"):
        tensor = args[0][0] if name == "allreduce_" else args[0]
        is_gradient = name == "allreduce_" and tensor.dtype not in (torch.float64, torch.int32)
        kind = purposes.get(group.group_name, "replicate") if is_gradient else "statistics"
        return {Transfer(kind, ranks): 2 * tensor.nbytes * others // len(ranks)}
    if name == "alltoall_base_":
        rows, sizes = args[1], args[4]
        size = (len(rows) - sizes[group.rank()]) * rows.shape[1] * rows.itemsize
        return {Transfer("expert", ranks, all_to_all=True): size}
    if name == "all_to_all_single":
        kept = args[2][group.rank()] * args[0].shape[1:].numel() * args[0].itemsize
        # Gradients' terms travel flat, and the experts' tokens as rows.
        of_sequences = purposes.get(group.group_name, "context")
        kind = {1: "fsdp", 2: "expert"}.get(args[0].dim(), of_sequences)
        return {Transfer(kind, ranks, all_to_all=True): args[0].nbytes - kept}
    if "gather" not in name and "scatter" not in name:
        return {}
    kind, source = "tensor", args[0]
    if func.namespace == "c10d":  # FSDP's buffers are flat.
        kind, source = "fsdp" if args[1].dim() == 1 else OVERLAPPED_TENSOR, args[1]
    whole = source.nbytes * len(ranks) if "gather" in name else source.nbytes
    return {Transfer(kind, ranks): whole * others // len(ranks)}
