"""Tensor, context and pipeline parallelism against one process. all_layouts.py has every pair."""

from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.jobs import assert_same_training, make_state, observe, random_batch, relative_gap
from tests.support.layouts import (
    alone,
    assert_exact_and_repeatable,
    assert_like_one_process,
    fill_zeros,
    options,
    split,
    words,
)
from tests.support.ranks import on_ranks, pools, stop
from tests.support.saves import saving, succeed, tensors
from titanlite import load_config
from titanlite.train.passes import forward_backward

TEN_STEPS = [
    ("gpt_oss", 2, "tensor"),
    ("deepseek_v3", 2, "context"),
    ("qwen3", 2, "pipeline"),
]
TWO_STEPS = [
    ("llama3", 2, "context three_keys unmasked"),
    ("llama3", 2, "pipeline interleaved deep three_rows"),
    ("llama3", 2, "pipeline pairs lora first_adapted"),
    ("llama3", 2, "pipeline lora last_adapted"),
    ("deepseek_v3", 2, "tensor direct_query biases experts exact"),
    ("deepseek_v3", 2, "tensor lora op"),
    ("gpt_oss", 2, "context lora experts exact tied"),
    ("gpt_oss", 4, "context4 expert full"),
    ("qwen3", 4, "tensor fsdp expert tied rounds full"),
    ("gpt_oss", 4, "tensor replicate second"),
    ("qwen3", 4, "context replicate op"),
    ("gpt_oss", 4, "tensor context"),
    ("gpt_oss", 4, "tensor fsdp two_heads"),
    ("llama3", 4, "context fsdp second"),
    ("llama3", 4, "pipeline4 deep tied experts"),
    ("deepseek_v3", 4, "pipeline fsdp expert op"),
    ("llama3", 4, "pipeline replicate tied second eight_rows rounds"),
    ("gpt_oss", 4, "pipeline context exact rounds reshard full"),
    ("qwen3", 4, "pipeline interleaved tensor deep tied rounds reshard"),
    pytest.param("llama3", 4, "pipeline tensor compile", marks=pytest.mark.slow),
    pytest.param("qwen3", 2, "context compile", marks=pytest.mark.slow),
]
ROUNDED = [
    ("llama3", 4, "tensor context fp8"),
    ("llama3", 2, "pipeline fp8"),
    ("llama3", 8, "tensor context pipeline bf16"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "names"), TEN_STEPS)
def test_ten_steps_equal_one_process_and_repeat_bit_for_bit(family, ranks, names):
    assert_exact_and_repeatable(family, ranks, names)


@pytest.mark.parametrize(("family", "ranks", "names"), TWO_STEPS)
def test_raw_gradients_and_their_norm_equal_one_process(family, ranks, names):
    assert_like_one_process(family, ranks, names, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "names"), ROUNDED)
def test_in_low_precision_a_layout_is_about_as_near_to_fp32_as_one_process_is(family, ranks, names):
    actual, expected = split(family, ranks, names, 2), alone(family, names, 2)
    if 8 in pools:  # No other test uses so many.
        stop(8)
    exact = alone(family, "", 2)
    for name, gradient in exact.gradients.items():
        ours, theirs = (relative_gap(each.gradients[name], gradient) for each in (actual, expected))
        assert theirs / 2 < ours < 2 * theirs, name
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("heads", ["two_heads", "six_heads"])
def test_uneven_and_empty_shards_of_a_split_weight_are_saved_and_resumed(tmp_path, heads):
    """Each tensor rank has one sink or three, for FSDP to shard over two ranks."""
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    succeed(saving(unbroken, *options(heads), steps=2))
    for steps in (1, 2):
        succeed(saving(run, *options(f"{heads} tensor"), steps=steps), 4)
    ours = tensors(run, 2)
    for name, expected in tensors(unbroken, 2).items():
        assert relative_gap(ours[name], expected) < 1e-4, name


def tokens_seen(names):
    config = load_config(None, words("deepseek_v3", names))
    state, seen = make_state(config), []
    for module in (*state.model.routers.values(), state.model.output):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2].numel()))
    report = forward_backward(state, random_batch(config, state.world, 1), {}).read()
    return seen, report.expert_load.sum(1).tolist()


def test_each_token_is_routed_and_scored_by_one_rank():
    tokens, top_k = 4 * 16, 2
    expected = [tokens // 4] * 3, [tokens * top_k] * 2  # Two routers and the loss.
    assert on_ranks(4, tokens_seen, "tensor context expert") == [expected] * 4


def sums_over_replicas(names):
    config = load_config(None, words("llama3", names))
    state = make_state(config)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        forward_backward(state, random_batch(config, state.world, 1), {})
    return reduce.call_count


def test_a_pipelines_replicas_reduce_once_however_many_rounds_a_step_has():
    once = on_ranks(4, sums_over_replicas, "pipeline replicate eight_rows")
    assert min(once) > 2
    assert on_ranks(4, sums_over_replicas, "pipeline replicate eight_rows rounds") == once


def hook_projections(state):
    fill_zeros(state)
    for block in state.model.blocks.values():
        for layer in (block.attention.wk, block.feed_forward.w3):
            layer.register_forward_hook(lambda _, args, out: 2 * out)


def test_a_hook_on_a_projection_still_acts_under_tensor_parallelism():
    whole, halved = (
        observe(n, words("llama3", names), 1, hook_projections)
        for n, names in ((1, ""), (2, "tensor"))
    )
    assert_same_training(halved, whole)
    assert whole.losses[0] != alone("llama3", "", 2).losses[0]
