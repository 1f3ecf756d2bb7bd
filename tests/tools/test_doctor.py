import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support.jobs import FAMILIES
from tests.support.runs import command
from titanlite.ops import exact_sums
from titanlite.ops.experts.grouped_matmuls import GroupedMatmuls
from titanlite.tools import doctor


def table(text):
    """Each check's result and detail."""
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| ")]
    return {name.strip(): (result.strip(), why.strip()) for name, result, _, why in rows[1:]}


def test_the_doctor_passes_and_says_what_it_could_not_check():
    said = command("doctor")
    assert said.status == 0, said.out
    assert torch.__version__.split("+")[0] in said.out
    rows = table(said.out)
    passed = [
        "experts: grouped_mm",
        "loss: torch",
        *(f"repeats bit for bit: {f}" for f in FAMILIES),
        "same bits: kernels",
        "same bits: order, recomputed",
    ]
    assert {rows[name][0] for name in passed} == {"ok"}
    assert rows["collectives"] == ("skip", "run under torchrun for this")
    assert all(why for result, why in rows.values() if result == "skip")


def test_the_doctor_exits_with_1_and_names_each_planted_fault():
    bias_gradient, train_step = GroupedMatmuls.bias_gradient, doctor.train_step
    steps = iter(range(100))

    def drifting_step(state, batch, lr, notes):
        return train_step(state, batch, lr * (1 + next(steps)), notes)

    with (
        mock.patch.object(GroupedMatmuls, "bias_gradient", lambda *args: -bias_gradient(*args)),
        mock.patch.object(doctor, "train_step", drifting_step),
        mock.patch.object(doctor, "FAMILIES", {"llama3": doctor.FAMILIES["llama3"]}),
    ):
        said = command("doctor")
    assert said.status == 1
    failed = {name: why for name, (result, why) in table(said.out).items() if result == "FAIL"}
    assert failed.keys() == {"experts: grouped_mm", "repeats bit for bit: llama3"}
    assert "the gradient of b13" in failed["experts: grouped_mm"]
    assert "differs" in failed["repeats bit for bit: llama3"]


def test_the_doctor_notices_sums_that_depend_on_their_order():
    def add_in_fp32(total, terms, *_):
        total.copy_(total.float() + terms.sum(0) / exact_sums.UNIT)

    with (
        mock.patch.object(exact_sums, "add_terms", add_in_fp32),
        mock.patch.multiple(doctor, FAMILIES={}, OPS=()),
    ):
        said = command("doctor")
    failed = {name: why for name, (result, why) in table(said.out).items() if result == "FAIL"}
    assert failed.keys() == {"same bits: kernels", "same bits: order, recomputed"}
    assert "step 1 differs" in failed["same bits: order, recomputed"]


@pytest.mark.slow
def test_under_torchrun_the_doctor_checks_the_collectives_and_prints_one_table():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "-m", "titanlite", "doctor"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| Check") == 1
    for name in (
        "collectives",
        *(f"same bits: {kind}" for kind in ("replicated", "expert parallel", "pipeline")),
    ):
        assert table(done.stdout)[name] == ("ok", "")
