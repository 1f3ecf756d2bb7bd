"""Steps that overflow static dispatch's buffers."""

from unittest import mock

import numpy as np
import pytest

from tests.support.jobs import flags, metrics, observe
from tests.support.ranks import on_ranks
from tests.support.runs import job, train
from titanlite.train import step
from titanlite.train.dispatch_policy import CALM_STEPS, DispatchPolicy

SPLIT = "--parallelism.expert_parallel_degree=2"
TIGHT = "--parallelism.expert_capacity_factor=0.5"


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_replay_gives_exact_dispatchs_bits_and_counts_nothing_twice(family):
    words = flags(family, SPLIT, "--training.local_batch_size=2", "--moe.bias_update_rate=0.01")
    replayed = observe(2, [*words, TIGHT], 3)
    exact = observe(2, [*words, "--parallelism.expert_dispatch=exact"], 3)
    assert [report.replayed for report in replayed.reports] == [True, False, False]
    assert replayed.losses == exact.losses
    for actual, expected in zip(replayed.reports, exact.reports, strict=True):
        assert (actual.expert_load.sum(1) == 8 * 16 * 2).all()
        assert np.array_equal(actual.expert_load, expected.expert_load)
        assert np.array_equal(actual.router_entropy, expected.router_entropy)
        assert actual.named == expected.named
        assert np.array_equal(actual.checksums, expected.checksums)


def test_static_dispatch_returns_after_enough_steps_in_a_row_that_fit():
    choice, exact = DispatchPolicy(always_exact=False), []
    for overflowed in [False, True, False, True] + [False] * (CALM_STEPS + 1):
        exact.append(choice.exact)
        choice.observe(overflowed)
    assert exact == [False] * 2 + [True] * (2 + CALM_STEPS) + [False]


def passes(folder, *more):
    with mock.patch.object(step, "forward_backward", wraps=step.forward_backward) as counted:
        train(folder, SPLIT, TIGHT, "--training.steps=6", "--checkpoint.enable", *more)
    return counted.call_count


def test_a_run_that_keeps_overflowing_takes_one_pass_a_step_and_resumes_bit_for_bit(tmp_path):
    run = tmp_path / "run"
    job(run)
    assert on_ranks(2, passes, run, "--checkpoint.interval=3") == [7, 7]
    unbroken = metrics(run)
    assert [line["replayed"] for line in unbroken] == [True] + [False] * 5
    assert all(line["exact_dispatch"] for line in unbroken)
    assert [line["tokens"] for line in unbroken] == [128 * n for n in range(1, 7)]

    assert on_ranks(2, passes, run, "--checkpoint.load_step=3") == [3, 3]
    for key in ("loss", "grad_norm", "replayed", "exact_dispatch"):
        assert [line[key] for line in metrics(run)] == [line[key] for line in unbroken]
