import functools
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from tests.support.jobs import (
    FAMILIES,
    assert_same_training,
    flags,
    make_state,
    observe,
    random_batch,
    relative_gap,
    whole,
)
from tests.support.layouts import options
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.parallel.mesh import World
from titanlite.train.job import resolve_job
from titanlite.train.passes import forward_backward
from titanlite.train.state import build_state

RECOMPUTE = {
    "full": ["--activation_checkpoint.mode=full"],
    **{
        option: [
            "--activation_checkpoint.mode=selective",
            f"--activation_checkpoint.selective_ac_option={option}",
        ]
        for option in ("2", "op", "experts")
    },
}


@functools.cache
def alone(family, *more):
    return observe(1, flags(family, *more))


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_sharding_changes_neither_weights_nor_gradients_nor_losses(family, ranks):
    assert_same_training(observe(ranks, flags(family)), alone(family))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_checkpointing_mode_gives_the_same_bits(family, ranks):
    expected = observe(ranks, flags(family), steps=1)
    for mode, words in RECOMPUTE.items():
        actual = observe(ranks, flags(family, *words), steps=1)
        assert (actual.reports[0].expert_load == expected.reports[0].expert_load).all()
        assert (actual.reports[0].expert_load.sum(1) == 8 * 16 * 2).all()
        for name, gradient in expected.gradients.items():
            assert torch.equal(actual.gradients[name], gradient), (mode, name)


@pytest.mark.parametrize("family", FAMILIES)
def test_accumulation_and_replication_leave_the_gradient_and_its_penalties_alone(family):
    penalties = ("--moe.aux_loss_coeff=0.1", "--moe.z_loss_coeff=0.1")
    split = ["--training.local_batch_size=1", "--parallelism.data_parallel_replicate_degree=2"]
    actual = observe(4, flags(family, *penalties, *split), steps=2)
    assert_same_training(actual, alone(family, *penalties))


def test_tied_embeddings_shard():
    tied = "--model.args.tie_embeddings=true"
    assert_same_training(observe(2, flags("llama3", tied), steps=2), alone("llama3", tied))


def test_more_ranks_than_experts():
    few = ("--model.args.num_experts=3",)
    assert_same_training(observe(4, flags("gpt_oss", *few), steps=2), alone("gpt_oss", *few))


def _collectives_of_a_step(words):
    config = load_config(None, words)
    state = make_state(config)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        forward_backward(state, random_batch(config, state.world, 1), {})
    return Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))


def _keeping_everything(words):
    job = resolve_job(load_config(None, words), dist.get_world_size(), None)
    job = job.keeping(["weights", "gradients"])
    state = build_state(job, World(job.layout, torch.device("cpu")))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        forward_backward(state, random_batch(job.config, state.world, 1), {})
    sent = Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))
    return sent, {name: whole(p.grad) for name, p in state.optimizer.parameters.items()}


@pytest.mark.parametrize("layout", ["", "replicate", "expert full"])
def test_kept_weights_and_gradients_are_sent_once_a_step_and_train_alike(layout):
    words = flags("gpt_oss", *options(layout))
    once, _ = on_ranks(4, _keeping_everything, words)[0]
    twice, gradients = on_ranks(4, _keeping_everything, [*words, "--training.local_batch_size=1"])[
        0
    ]
    for name in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):
        assert twice[name] == once[name] > 1
    for name, expected in alone("gpt_oss").gradients.items():
        assert relative_gap(gradients[name], expected) < 1e-5, name


def test_accumulation_repeats_no_sum_over_replicas_and_no_gather_of_kept_weights():
    layout = [*options("replicate"), "--parallelism.fsdp_reshard_after_forward=never"]
    twice = flags("gpt_oss", *layout, "--training.local_batch_size=1")
    one, two = (
        on_ranks(4, _collectives_of_a_step, w)[0] for w in (flags("gpt_oss", *layout), twice)
    )
    scatter = "c10d::_reduce_scatter_base_"
    assert one["c10d::allreduce_"] > 1 and one["c10d::_allgather_base_"] > 1 and one[scatter] > 1
    assert two == one + Counter({scatter: one[scatter]})
    assert_same_training(observe(4, twice, steps=3), alone("gpt_oss"))
