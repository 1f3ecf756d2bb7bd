"""Which collectives' results activation checkpointing keeps."""

from typing import Any

import torch

from titanlite.parallel import exchange, overlapped_linear
from titanlite.parallel.collectives import ops
from titanlite.parallel.experts import operators  # noqa: F401 (It registers them.)


def is_routing(op: Any, args: tuple[Any, ...]) -> bool:
    return op in (exchange.SIZES_OP, torch.ops.titanlite.trip_size.default)


def is_transfer(op: Any, args: tuple[Any, ...]) -> bool:
    if op is ops.all_to_all_single.default:
        # The experts' rows are kept. Context parallelism's heads would be latent attention's whole keys.
        return args[0].dim() == 2
    ours = torch.ops.titanlite
    sums = ops.reduce_scatter_tensor.default, ours.bring_home.default, ours.trip_end.default
    return op in (*sums, overlapped_linear.SUM_OP, ours.trip_send.default)
