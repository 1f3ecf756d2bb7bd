"""Counts what a MoE layer keeps for backward at the real shapes, by tracing it on the meta device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import counting
from benchmarks.results import Cases, Result
from benchmarks.workloads import Selection, Setup
from titanlite import load_config
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import meta_decoder
from titanlite.nn.moe import MoE
from titanlite.plan.cards import CARDS
from titanlite.plan.fake_job import fake_kernels, fake_world
from titanlite.train.job import Job, resolve_job
from titanlite.train.model_setup import TRANSFORMS, RankModel
from titanlite.transforms.remake import with_remaking

MODELS = (("deepseek_v3", "16B"), ("gpt_oss", "20b"))
TOKENS = 8192


def cases(setup: Setup, selection: Selection) -> Cases:
    for family, flavor in MODELS:
        yield f"{family} {flavor}", functools.partial(measure, family, flavor)


def _as_trained(job: Job) -> MoE:
    """Return the first MoE layer, after all that the trainer does to a model."""
    with fake_world(job.layout, 0) as world:
        part = RankModel(job, world, meta_decoder(job.model))
        for transform in TRANSFORMS:
            transform(part)
    return part.model.blocks[job.model.moe_layers[0]].moe


def measure(family: str, flavor: str) -> Result:
    flags = [f"--model.name={family}", f"--model.flavor={flavor}", "--training.dtype=bfloat16"]
    config = load_config(None, [*flags, "--activation_checkpoint.mode=none"])
    job = resolve_job(config, 1, CARDS["h100"].capability)
    moe, shape, context = _as_trained(job), job.model, ForwardContext(job.kernels)
    x = torch.empty(1, TOKENS, shape.dim, dtype=torch.bfloat16, device="meta", requires_grad=True)

    def kept(run: Callable[[], object], *counted_elsewhere: Tensor) -> int:
        # A part remakes its cheap tensors only within this call, which its block would make.
        as_in_a_block = functools.partial(with_remaking, run)
        left_out = [*moe.parameters(), *counted_elsewhere]
        return counting.total(counting.saved(as_in_a_block, lambda: left_out))

    shared = moe.shared_experts
    with fake_kernels(job.target):
        ids, scores = moe.router(x, context)
        return {
            "tokens": TOKENS,
            "formula_bytes": TOKENS * (2 * shape.dim + 4 * shape.top_k * shape.moe_inter_dim),
            "experts_bytes": kept(lambda: moe.experts(x[0], ids[0], scores[0], None, job.kernels)),
            "router_bytes": kept(lambda: moe.router(x, context), x),
            "shared_bytes": 0 if shared is None else kept(lambda: shared(x, context), x),
        }
