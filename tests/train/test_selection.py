"""The choice of kernels, and the check that guards it."""

import contextlib
import json
import logging
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.devices import DEVICES
from tests.support.interpreter import interpreted, on_device
from tests.support.jobs import flags, make_trainee
from tests.support.ranks import on_ranks
from tests.support.runs import command, job, train
from titanlite import load_config
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.choices import candidates, triton_obstacle
from titanlite.ops.kernels import Kernels

pytest.importorskip("triton")

TRITON = ["--kernels.experts=triton", "--kernels.loss=triton"]
CUDA = torch.device("cuda")


def plant(kernel_name, fault):
    """Let one kernel run as usual, and then call `fault` on its arguments."""
    from titanlite.ops.triton import loss, matmul, sums

    module = next(module for module in (loss, matmul, sums) if hasattr(module, kernel_name))
    kernel = getattr(module, kernel_name)

    class Wrong:
        def __getitem__(self, grid):
            def run(*arguments, **constants):
                kernel[grid](*arguments, **constants)
                fault(dict(zip(kernel.arg_names, arguments, strict=False)))

            return run

    return mock.patch.object(module, kernel_name, Wrong())


def _cannot_build(_):
    raise RuntimeError("out of resource: shared memory")


FAULTS = {
    "forward": ("combine_kernel", lambda a: a["out"][-30:].zero_(), "the output"),
    "nan": ("up_kernel", lambda a: a["weighted"][1].fill_(torch.nan), "the output is off by nan"),
    "scores": ("back_kernel", lambda a: a["grad_scores"].mul_(2), "the gradient of scores"),
    "idle_expert": ("weight_kernel", lambda a: a["out"][0].fill_(1000), "the gradient of w13"),
    "bias": ("bias_kernel", lambda a: a["out"].neg_(), "the gradient of b13"),
    "build": ("up_kernel", _cannot_build, "RuntimeError: out of resource"),
    "loss": ("cross_entropy_kernel", lambda a: a["grad"].mul_(0.9), "the gradient of x"),
}


def _check(device, fault):
    kernel, spoil, _ = FAULTS[fault]
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    checker = Checker(Sizes(dim=32, hidden=16, vocab_size=100), torch.device(device), dtype)
    with plant(kernel, spoil):
        op = "loss" if fault == "loss" else "experts"
        return checker.problem(op, Kernels(2**24, "", "triton", "triton"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_names_what_a_planted_kernel_gets_wrong(fault, device):
    assert FAULTS[fault][2] in on_device(device, _check, fault)


def _random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def _build_with_a_fault_on_rank_1():
    config = load_config(None, flags("gpt_oss", *TRITON))
    fault = plant(*FAULTS["bias"][:2]) if dist.get_rank() == 1 else contextlib.nullcontext()
    before = _random_state()
    with (
        fault,
        mock.patch.object(logging.getLogger("titanlite.train.selection"), "warning") as warn,
    ):
        kernels = make_trainee(config).kernels
    warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    return kernels, warnings, _random_state() == before


def test_a_fault_on_one_rank_makes_all_fall_back_and_say_why():
    results = interpreted(on_ranks, 2, _build_with_a_fault_on_rank_1)
    for kernels, (warning,), random_state_is_untouched in results:
        assert (kernels.experts, kernels.loss) == ("grouped_mm", "triton")
        for words in ("triton", "rank 1", "the gradient of b13", "fall back to grouped_mm"):
            assert words in warning
        assert random_state_is_untouched


def _train_with_a_fault(folder):
    few = ["--training.global_batch_size=1", "--training.local_batch_size=1"]
    with plant(*FAULTS["forward"][:2]):
        return train(folder, *TRITON, *few)


def test_a_run_warns_and_records_the_kernels_that_it_really_used(tmp_path):
    said = interpreted(_train_with_a_fault, tmp_path / "run")
    assert "the output is off" in " ".join((said.out + said.err).split())
    kernels = json.loads((tmp_path / "run/run.json").read_text())["kernels"]
    assert (kernels["experts"], kernels["loss"]) == ("grouped_mm", "triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton can run here")
def test_forcing_triton_where_it_cannot_run_is_an_error(tmp_path):
    said = command("train", *job(tmp_path / "run", "--kernels.experts=triton"))
    assert said.status == 2
    assert "kernels.experts" in said.err
    assert "TRITON_INTERPRET" in said.err


@pytest.mark.parametrize(
    ("capability", "dtype", "experts", "row"),
    [
        ((8, 0), torch.bfloat16, "triton", "sm_80"),
        ((8, 6), torch.bfloat16, "triton", "sm_89"),
        ((9, 0), torch.bfloat16, "grouped_mm", "sm_90"),
        ((9, 0), torch.float32, "triton", "sm_90"),
        ((10, 3), torch.bfloat16, "grouped_mm", "sm_100"),
        ((12, 0), torch.bfloat16, "triton", "sm_89"),
    ],
)
def test_each_card_gets_its_default_and_its_tiles(capability, dtype, experts, row):
    from titanlite.ops.triton.launch import architecture

    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        assert candidates("experts", capability, dtype)[0] == experts
        assert architecture(CUDA) == row


def test_an_old_card_or_a_missing_compiler_rules_triton_out(monkeypatch):
    with mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)):
        assert "sm_80" in triton_obstacle(CUDA)
    monkeypatch.setenv("CC", "no-such-compiler")
    with mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):
        assert "no-such-compiler" in triton_obstacle(CUDA)
