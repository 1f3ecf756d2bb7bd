"""titanlite as a subject: the trainer's own model and step."""

import dataclasses
import itertools

import torch

from benchmarks.subject import Subject, forward_backward
from benchmarks.workloads import LR, Job, Layer, Setup
from titanlite import load_config
from titanlite.config.schema import Config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.nn.moe import Experts
from titanlite.nn.shape import Shape
from titanlite.ops.kernels import choose_kernels
from titanlite.parallel.layout import plan_layout
from titanlite.parallel.world import World
from titanlite.train.step import train_step
from titanlite.train.trainee import build_trainee


def configure(job: Job, setup: Setup, *more: str, compiled: bool = False) -> Config:
    flags = [
        f"--model.name={job.family}",
        f"--model.flavor={job.flavor}",
        *(f"--model.args.{key}={value}" for key, value in job.args.items()),
        f"--optimizer.lr={LR}",
        f"--training.local_batch_size={job.batch}",
        f"--training.seq_len={job.seq_len}",
        f"--training.mixed_precision_param={str(setup.dtype).removeprefix('torch.')}",
        "--activation_checkpoint.mode=none",
        "--validation.no-enable",
        "--checkpoint.no-enable",
        "--compile.enable" if compiled else "--compile.no-enable",
    ]
    return load_config(None, [*flags, *job.flags, *more])


def one_rank(config: Config, job: Job, setup: Setup) -> World:
    return World(plan_layout(config, job.shape, 1), setup.device)


def model(job: Job, setup: Setup, compiled: bool) -> Subject:
    config = configure(job, setup, compiled=compiled)
    trainee = build_trainee(config, one_rank(config, job, setup))
    steps, vocab_size = itertools.count(), job.shape.vocab_size

    def step() -> float:
        part = to_microbatch(job.rows(next(steps), vocab_size), None)
        report = train_step(trainee, Batch([part], job.batch, job.tokens), LR, {})
        if report.skipped:
            raise RuntimeError(f"the step made no update: {report.skipped}")
        return report.loss

    return Subject(step, trainee.model)


def experts(
    layer: Layer, setup: Setup, compiled: bool, workspace_mib: float | None = None
) -> Subject:
    shape = Shape(
        vocab_size=1, dim=layer.dim, n_layers=1, n_heads=1,
        num_experts=layer.experts, top_k=layer.top_k, moe_inter_dim=layer.hidden,
    )  # fmt: skip
    with torch.device("meta"):
        module = Experts(shape, 0)
    kernels = choose_kernels(setup.device, setup.dtype, workspace_mib)
    if compiled:
        kernels = dataclasses.replace(kernels, experts_compiler="inductor")
    return forward_backward(
        module, lambda *routed: module(*routed, None, kernels), layer.inputs(setup), setup
    )
