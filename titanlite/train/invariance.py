"""What a job under `debug.layout_invariant` says of itself, and how it draws random numbers."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from titanlite import __version__, plugins
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import seed_of
from titanlite.runtime.device import seed_generators
from titanlite.train.job import Job
from titanlite.transforms.wrap import wrap

log = logging.getLogger(__name__)

STATE_KEY = "arithmetic"


def arithmetic(job: Job) -> dict[str, Any] | None:
    """Return what changes the bits even in that mode, besides the kernels and the card."""
    if not job.config.debug.layout_invariant:
        return None
    return {
        "the microbatch": job.batching.microbatch,
        "parallelism.tensor_parallel_degree": job.layout.tensor,
        "parallelism.context_parallel_degree": job.layout.context,
        "training.enable_cpu_offload": job.offloads,
        "titanlite": __version__,
        "PyTorch": str(torch.__version__),
    }


def announce_invariance(job: Job, resumed_state: Mapping[str, Any]) -> None:
    if (now := arithmetic(job)) is None:
        return
    config, batching = job.config, job.batching
    log.info(
        f"debug.layout_invariant: the bits are those of any layout with {batching.rows} rows a step, "
        f"in microbatches of {batching.microbatch}. The job runs uncompiled, on one CPU thread."
    )
    if job.requested.compile.enable:
        log.warning("compile.enable is turned off: compiled code rounds as it happens to be fused.")
    if job.requested.training.global_batch_size == -1:
        log.warning(
            "training.global_batch_size is unset, so it follows the number of ranks. To repeat this "
            f"run on another number, set it to {batching.rows}."
        )
    if batching.microbatch != config.training.local_batch_size:
        log.warning(
            f"The microbatch is parallelism.pipeline_parallel_microbatch_size = {batching.microbatch}. "
            "A run with no pipeline has the same bits if that is its training.local_batch_size."
        )
    unvouched = [f"the callback {name!r}" for name in config.training.callbacks]
    if config.optimizer.name in plugins.OPTIMIZERS:
        unvouched.append(f"the optimizer {config.optimizer.name!r}")
    if unvouched:
        log.warning(
            f"Plug-ins see this rank's shards, so debug.layout_invariant cannot answer for what "
            f"{' or '.join(unvouched)} computes from them."
        )
    before = resumed_state.get(STATE_KEY) or now
    if changes := [f"{k} was {before[k]} and is {now[k]}" for k in now if before[k] != now[k]]:
        log.warning(
            "From here the bits differ from those of a run that never stopped, whatever "
            f"debug.layout_invariant does: {', '.join(changes)}."
        )


def seed_each_block(model: Decoder) -> None:
    """Dropout then depends on the microbatch and the layer, and not on what ran before them."""
    for layer, block in model.blocks.items():
        wrap(block, functools.partial(_seeded, layer))


def _seeded(
    layer: int, forward: Callable[..., Tensor], x: Tensor, context: ForwardContext
) -> Tensor:
    seed_generators(x.device, seed_of(f"{context.seed_key}/layer {layer}"))
    return forward(x, context)
