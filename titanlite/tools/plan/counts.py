"""What one operator computes and sends.

FLOPs are keyed by "flops" or "flops in 8 bits". Traffic is keyed by a `Transfer`.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

FLOPS, FLOPS_8 = "flops", "flops in 8 bits"
# What an all-reduce is for, by the file that calls it. Any other sums the step's statistics.
ALL_REDUCES = {
    "_fsdp_collectives.py": "replicate",
    "parallel/tensor.py": "tensor",
    "parallel/pipeline.py": "pipeline",
}


class Transfer(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    """Of the group, or the two ends of a send."""
    all_to_all: bool = False

    def share_across_nodes(self, rank: int, gpus_per_node: int) -> float:
        """The least that must leave the node. A ring leaves it once for all its ranks there."""
        near = sum(other // gpus_per_node == rank // gpus_per_node for other in self.ranks)
        if near == len(self.ranks):
            return 0.0
        return (len(self.ranks) - near) / (len(self.ranks) - 1) if self.all_to_all else 1 / near


def flops(func: Any, args: Sequence[Any], pairs: int) -> dict[str, int]:
    """Of matmuls and attention. Attention counts only the keys that a query can see."""
    name = func.overloadpacket.__name__
    if name in ("mm", "addmm", "addmm_", "_scaled_mm"):
        a, b = args[1:3] if name.startswith("addmm") else args[:2]
        return {FLOPS_8 if a.itemsize == 1 else FLOPS: 2 * a.numel() * b.shape[1]}
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        q, _, v = (t.transpose(1, 2) for t in args[backward : backward + 3])
        return {FLOPS: _attention(q, v, 0) * (1 + backward)}
    if name in ("attention_forward", "attention_backward"):
        backward = name == "attention_backward"
        documents, window = args[6:8] if backward else args[4:6]
        # How short the masked documents are is not known, and a lower bound must not guess.
        return {
            FLOPS: 0
            if documents is not None
            else _attention(args[backward], args[backward + 2], window) * (1 + backward)
        }
    if name == "experts_forward":
        return {FLOPS_8 if any(args[12:13]) else FLOPS: 6 * pairs * args[4].shape[1:].numel()}
    if name == "experts_backward":
        need_x, _, need_w13, need_w2 = args[14][:4]
        matmuls = 1 + 2 * need_x + 2 * need_w13 + need_w2
        return {
            FLOPS_8 if any(args[17:18]) else FLOPS: 2 * pairs * args[5].shape[1:].numel() * matmuls
        }
    return {}


def _attention(q: Tensor, v: Tensor, window: int) -> int:
    batch, seq, heads, width = q.shape
    reach = window or seq
    return 2 * batch * heads * (width + v.shape[-1]) * (seq * reach - reach * (reach - 1) // 2)


def _all_reduce_kind() -> str:
    frame: Any = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if kind := next((kind for end, kind in ALL_REDUCES.items() if file.endswith(end)), None):
            return kind
        if file.endswith(("train/measure.py", "parallel/context.py")):
            break
        frame = frame.f_back
    return "statistics"


def traffic(func: Any, args: Sequence[Any]) -> dict[Transfer, int]:
    """The bytes that this rank sends to others, by ring algorithms."""
    if func.namespace not in ("c10d", "_c10d_functional"):
        return {}
    name = func.overloadpacket.__name__
    if func.namespace == "c10d":
        handles = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
        group = dist.ProcessGroup.unbox(handles[0])
    elif isinstance(args[-1], str):
        resolve: Any = dist.distributed_c10d._resolve_process_group  # Private in 2.11 to 2.14.
        group = resolve(args[-1])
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
        return {Transfer(_all_reduce_kind(), ranks): 2 * tensor.nbytes * others // len(ranks)}
    if name == "all_to_all_single":
        kept = args[2][group.rank()] * args[0].shape[1:].numel() * args[0].itemsize
        return {
            Transfer("expert" if args[0].dim() == 2 else "context", ranks, True): args[0].nbytes
            - kept
        }
    kind, source = ("fsdp", args[1]) if func.namespace == "c10d" else ("tensor", args[0])
    if "gather" in name:
        return {Transfer(kind, ranks): source.nbytes * others}
    return (
        {Transfer(kind, ranks): source.nbytes * others // len(ranks)} if "scatter" in name else {}
    )
