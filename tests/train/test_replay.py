"""Steps that overflow static dispatch's buffers."""

from unittest import mock

import numpy as np
import pytest

from tests.support.jobs import flags, metrics, observe
from tests.support.ranks import on_ranks
from tests.support.runs import job, train
from titanlite.train import step
from titanlite.train.dispatch_policy import CALM_STEPS, PlainPolicy

SPLIT = "--parallelism.expert_parallel_degree=2"
TIGHT = "--parallelism.expert_capacity_factor=0.5"


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_replay_gives_exact_dispatchs_bits_and_counts_nothing_twice(family):
    words = flags(family, SPLIT, "--training.local_batch_size=2", "--moe.bias_update_rate=0.01")
    (replayed,) = observe(2, [*words, TIGHT], 1).reports
    (exact,) = observe(2, [*words, "--parallelism.expert_dispatch=exact"], 1).reports
    assert (replayed.replayed, exact.replayed) == (True, False)
    assert (replayed.expert_load.sum(1) == 8 * 16 * 2).all()
    assert (replayed.loss, replayed.named) == (exact.loss, exact.named)
    for name in ("expert_load", "router_entropy", "checksums", "dispatch_loads"):
        assert np.array_equal(getattr(replayed, name), getattr(exact, name))


def test_an_overflow_in_a_layer_that_gets_no_gradient_is_replayed_too():
    words = flags("gpt_oss", "--lora.rank=4", "--lora.targets=layers.1.attention")
    actual = observe(2, [*words, SPLIT, "--parallelism.expert_capacity_factor=4"], 1, cramp_layer_0)
    assert actual.reports[0].replayed
    assert actual.losses == pytest.approx(observe(1, words, 1).losses, rel=1e-6)


def cramp_layer_0(state):
    state.dispatch.capacities.tables[0] //= 8
    state.dispatch.resize()


def test_layout_invariant_dispatch_turns_static_after_enough_steps_in_a_row_that_fit():
    choice, exact = PlainPolicy(), []
    for overflowed in [False, True, False, True] + [False] * (CALM_STEPS + 1):
        exact.append(choice.exact)
        choice.observe(mock.Mock(overflow=np.array([overflowed])))
    assert exact == [False] * 2 + [True] * (2 + CALM_STEPS) + [False]


def passes(folder, *more):
    with mock.patch.object(step, "forward_backward", wraps=step.forward_backward) as counted:
        train(folder, SPLIT, TIGHT, "--training.steps=6", "--checkpoint.enable", *more)
    return counted.call_count


def test_a_run_is_static_again_after_a_replay_and_resumes_with_its_capacities(tmp_path):
    run = tmp_path / "run"
    job(run)
    counted = on_ranks(2, passes, run, "--checkpoint.interval=3")
    unbroken = metrics(run)
    replays = [line["step"] for line in unbroken if line["replayed"]]
    assert replays[0] == 1 and len(replays) < 3 and counted == [6 + len(replays)] * 2
    assert [line["step"] for line in unbroken if line["exact_dispatch"]] == replays
    assert [line["tokens"] for line in unbroken] == [128 * n for n in range(1, 7)]

    on_ranks(2, passes, run, "--checkpoint.load_step=3")
    for key in ("loss", "grad_norm", "replayed", "dispatch_padding"):
        assert [line[key] for line in metrics(run)] == [line[key] for line in unbroken]
