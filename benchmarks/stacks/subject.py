"""A subject is one stack, ready to be measured. The peers build theirs from these pieces."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.workloads import LR, Routed, Setup, WholeModel


class Subject(NamedTuple):
    step: Callable[[], float | None]
    """It runs once, and returns the loss if there is one."""
    model: nn.Module


def compute_in(setup: Setup, modules: Iterable[nn.Module]) -> None:
    """Keep fp32 weights and compute in `setup.dtype` through FSDP2, as titanlite does."""
    if setup.dtype == torch.float32:
        return
    mesh = init_device_mesh(setup.device.type, (1,))
    policy = MixedPrecisionPolicy(setup.dtype, torch.float32, cast_forward_inputs=False)
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=policy)


def training(
    model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], work: WholeModel, setup: Setup
) -> Subject:
    """A step does the least that a trainer must: backward, clipping, AdamW and reading the loss."""
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, LR, (0.9, 0.95), weight_decay=0.1, fused=True)
    steps, vocab_size = itertools.count(), work.shape.vocab_size

    def step() -> float:
        rows = torch.from_numpy(work.rows(next(steps), vocab_size))
        rows = rows.to(setup.device, non_blocking=True)  # titanlite does not wait either.
        loss = loss_of(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Subject(step, model)


def forward_backward(
    experts: nn.Module, call: Callable[..., Tensor], inputs: Routed, setup: Setup
) -> Subject:
    """Give `experts` random weights. A step is `call(x, ids, scores)` and all its gradients."""
    experts.to(setup.dtype).to_empty(device=setup.device)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=0.02)

    def step() -> None:
        out = call(inputs.x, inputs.ids, inputs.scores)
        torch.autograd.grad(out, [inputs.x, inputs.scores, *experts.parameters()], inputs.grad)

    return Subject(step, experts)
