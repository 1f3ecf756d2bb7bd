import math

import pytest
import torch

from tests.support.runs import command
from tests.support.saves import (
    after_backward,
    assert_same_run,
    assert_same_tensors,
    attempt,
    history,
    names,
    saving,
    succeed,
    tensors,
)

SPIKES = ["--training.spike_factor=10", "--training.spike_window=6"]


def skipped(run):
    return [step for step, skip in history(run, ["step", "skipped"]) if skip]


@pytest.mark.parametrize(("ranks", "value"), [(1, math.inf), (2, math.nan)])
def test_a_non_finite_gradient_is_named_and_changes_nothing(tmp_path, ranks, value):
    run = tmp_path / "run"
    words = saving(run, "--checkpoint.interval=1", steps=3)
    said = succeed(words, ranks, scales={2: value}, culprit=ranks - 1)
    assert "Step 2 is skipped: the gradient is not finite in norm.weight." in said.err
    assert skipped(run) == [2]
    assert_same_tensors(tensors(run, 2), tensors(run, 1))
    assert all(tensor.isfinite().all() for tensor in tensors(run, 3).values())


@pytest.mark.parametrize(
    ("flags", "step", "expected"), [([], 4, []), (SPIKES, 3, []), (SPIKES, 4, [4])]
)
def test_a_spike_is_skipped_if_asked_once_half_the_window_is_known(tmp_path, flags, step, expected):
    said = succeed(saving(tmp_path / "run", *flags, "--checkpoint.no-enable"), scales={step: 1e4})
    assert skipped(tmp_path / "run") == expected
    assert ("most of all in norm.weight" in said.err) == bool(expected)


def test_the_first_step_of_a_resume_is_judged_against_the_steps_before_it(tmp_path):
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    succeed(saving(unbroken, *SPIKES, steps=5), scales={4: 1e4})
    succeed(saving(run, *SPIKES, steps=5), stop_in=3)
    succeed(saving(run, *SPIKES, steps=5), scales={1: 1e4})
    assert skipped(run) == [4]
    assert_same_run(run, unbroken, 5)


def test_several_skips_in_a_row_stop_the_run_with_its_last_good_state(tmp_path):
    run = tmp_path / "run"
    more = ["--training.max_skipped_steps=3", "--checkpoint.keep_latest_k=1"]
    words = saving(run, *more, "--checkpoint.interval=1", steps=7)
    succeed(words, scales=dict.fromkeys([1, 3], math.nan), stop_in=3)
    said = attempt(words, scales=dict.fromkeys(range(1, 9), math.nan))
    assert said.status == 1
    assert "3 steps in a row were skipped, so the run stops with the weights of step 2" in said.err
    assert names(run) == ["step-2", "step-3", "step-4", "step-5"]
    assert_same_tensors(tensors(run, 5), tensors(run, 2))
    succeed(words)
    assert skipped(run) == [1, 3, 4, 5]


def cuda_runs_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def host_runs_out(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("fail", [cuda_runs_out, host_runs_out])
def test_running_out_of_memory_names_the_settings_that_would_help(tmp_path, fail):
    with after_backward(fail):
        said = command(*saving(tmp_path / "run"))
    assert said.status == 1
    for text in ("out of memory", "local_batch_size from 8", "activation_checkpoint.mode"):
        assert text in said.err
    assert "data_parallel_replicate_degree" not in said.err
