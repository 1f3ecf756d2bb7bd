import functools

import pytest
import torch

from tests.support.jobs import FAMILIES, assert_same_training, flags, observe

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
