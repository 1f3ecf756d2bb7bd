"""Where not every label counts, a loss is divided by the number that do, in the whole step.

They are counted on the device, so the host waits for nothing and a CUDA graph serves any masks.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.nn.context import Inputs
from titanlite.ops.loss import IGNORE
from titanlite.parallel.mesh import World


def with_label_weights(
    microbatches: Sequence[Inputs], world: World, has_loss_masks: bool
) -> tuple[list[Inputs], Tensor]:
    """Weigh each depth of multi-token prediction, and the language loss if it has masks.

    Also return how many labels count in the language loss, in each of the step's rows.
    """
    labels = [
        torch.stack([each.labels, *(ahead.labels for ahead in each.context.ahead)])
        for each in microbatches
    ]
    mine = (torch.cat(labels, 1) != IGNORE).sum(2, dtype=torch.int32)
    counts = mine.new_zeros(world.layout.data, *mine.shape)
    counts[world.data_rank] = mine
    if world.stage_ranks > 1:
        dist.all_reduce(counts, group=world.stage_group)
    own, *deeper = counts.sum((0, 2)).clamp(min=1).float().reciprocal()

    weighted = []
    for tokens, its_labels, context in microbatches:
        pairs = zip(context.ahead, deeper, strict=True)
        context = replace(context, ahead=tuple(a._replace(label_weight=w) for a, w in pairs))
        if has_loss_masks:
            context = replace(context, label_weight=own)
        weighted.append(Inputs(tokens, its_labels, context))
    return weighted, counts[:, 0].flatten()
