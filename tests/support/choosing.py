"""The choice of kernels for a card that is not here, with given checks' results and given times."""

from unittest import mock

import torch

from tests.support.jobs import flags
from titanlite import load_config
from titanlite.train import kernel_choice, kernel_timing
from titanlite.train.job import resolve_job


def choose(capability, *words, failing=(), times=({},), earlier=None, card="H100"):
    """Return the job, and the ops that were timed.

    `failing` holds "op: backend". `times` has each rank's milliseconds by backend: 1 where it is
    not named, and None where it cannot run.
    """
    timed = []

    def problem(op, kernels):
        name = getattr(kernels, op)
        compiled = f"compiled {name}" if getattr(kernels, f"{op}_compiler", "") else name
        return "it is off" if {f"{op}: {name}", f"{op}: {compiled}"} & set(failing) else None

    def quantized_problem(recipe, grouped, backend):
        return "it is off" if f"{recipe}: {backend}" in failing else None

    def time_here(op, trial, attempts, dtype, device):
        timed.append(op)
        return attempts

    def gather(value):
        if not isinstance(value, dict):
            return [value] * len(times)
        return [{name: ms for name in value if (ms := each.get(name, 1))} for each in times]

    world = mock.Mock(device=torch.device("cuda"), gather=gather, on_first=lambda run: run())
    world.on_each = world.on_first
    usual = "--training.mixed_precision_param=bfloat16", "--compile.no-enable"
    config = load_config(None, flags("gpt_oss", *usual, *words))
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch.object(
            kernel_choice,
            "Checker",
            lambda *_: mock.Mock(problem=problem, quantized_problem=quantized_problem),
        ),
        mock.patch.object(kernel_choice, "device_name", return_value=card),
        mock.patch.multiple(kernel_timing, device_name=lambda _: card, _time_here=time_here),
    ):
        job = resolve_job(config, 1, capability)
        return kernel_choice.with_chosen_kernels(job, world, earlier), timed
