"""Runs titanlite as a subject, with the trainer's own model and step."""

import itertools

import torch

from benchmarks.stacks.subject import Subject, forward_backward
from benchmarks.workloads import LR, Layer, Setup, WholeModel
from titanlite import load_config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.nn.block_config import MoEConfig, block_configs
from titanlite.nn.config import ModelConfig
from titanlite.nn.experts import Experts
from titanlite.ops.backends import Target, candidates, pytorch_kernels
from titanlite.ops.devices import capability_of
from titanlite.parallel.mesh import World
from titanlite.train.job import Job, resolve_job
from titanlite.train.state import build_state
from titanlite.train.step import train_step


def one_rank_job(work: WholeModel, setup: Setup, *more: str, compiled: bool = False) -> Job:
    flags = [
        f"--model.name={work.family}",
        f"--model.flavor={work.flavor}",
        *(f"--model.args.{key}={value}" for key, value in work.args.items()),
        f"--optimizer.lr={LR}",
        f"--training.local_batch_size={work.batch}",
        f"--training.seq_len={work.seq_len}",
        f"--training.mixed_precision_param={setup.dtype_name}",
        "--activation_checkpoint.mode=none",
        "--validation.no-enable",
        "--checkpoint.no-enable",
        "--compile.enable" if compiled else "--compile.no-enable",
    ]
    config = load_config(None, [*flags, *work.flags, *more])
    return resolve_job(config, 1, capability_of(setup.device))


def model(work: WholeModel, setup: Setup, compiled: bool) -> Subject:
    job = one_rank_job(work, setup, compiled=compiled)
    state = build_state(job, World(job.layout, setup.device))
    steps = itertools.count()

    def step() -> float:
        part = to_microbatch(work.rows(next(steps), job.model.vocab_size), None)
        stats = train_step(state, Batch([part], work.batch, work.tokens), LR, {})
        if stats.skipped:
            raise RuntimeError(f"the step made no update: {stats.skipped}")
        return stats.loss

    return Subject(step, state.model)


def experts(
    layer: Layer, setup: Setup, compiled: bool, workspace_mib: float | None = None
) -> Subject:
    shape = ModelConfig(
        vocab_size=1, dim=layer.dim, n_layers=1, n_heads=1,
        num_experts=layer.experts, top_k=layer.top_k, moe_inter_dim=layer.hidden,
    )  # fmt: skip
    config = block_configs(shape)[0].ffn
    assert isinstance(config, MoEConfig)
    with torch.device("meta"):
        module = Experts(config)
    kernels = pytorch_kernels(setup.device, setup.dtype, workspace_mib)
    preferred = candidates("experts", Target(capability_of(setup.device), setup.dtype))[0]
    kernels = kernels.using("experts", preferred)
    if compiled:
        kernels = kernels.compiling("experts", "inductor")
    return forward_backward(
        module, lambda *routed: module(*routed, None, kernels), layer.inputs(setup), setup
    )
