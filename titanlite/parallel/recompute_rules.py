"""Which collectives' results activation checkpointing keeps."""

from typing import Any

import torch

from titanlite.parallel import exchange
from titanlite.parallel.collectives import ops


def is_routing(op: Any, args: tuple[Any, ...]) -> bool:
    return op is exchange.SIZES_OP


def is_transfer(op: Any, args: tuple[Any, ...]) -> bool:
    if op is ops.all_to_all_single.default:
        # The experts' rows are kept. Context parallelism's heads would be latent attention's whole keys.
        return args[0].dim() == 2
    return op in (ops.reduce_scatter_tensor.default, torch.ops.titanlite.bring_home.default)
