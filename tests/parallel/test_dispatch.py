"""Each way that tokens can take to their experts, against one process."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.parallel.test_expert import PENALTIES, alone, collapse, recompute
from tests.support.jobs import (
    assert_same_training,
    flags,
    make_state,
    observe,
    random_batch,
    relative_gap,
)
from tests.support.layouts import fill_zeros
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.parallel.experts.lanes import Exchange, Flight, lanes_of
from titanlite.parallel.experts.sizes import Sizes
from titanlite.runtime.process_group import RankInfo, ranks_on_every_node
from titanlite.train.passes import forward_backward
from titanlite.train.step import train_step

P = "--parallelism."
FOUR = f"{P}expert_parallel_degree=4"
NODES = f"{P}ranks_per_node=2"
ROOMY = f"{P}expert_capacity_factor=4"
# One has shared experts and so sends two halves. The other computes an own piece.
FAMILIES = ["deepseek_v3", "gpt_oss"]


def lean(rounds, state):
    fill_zeros(state)
    policy = state.dispatch
    policy.capacities.tables *= 2
    policy.resize()
    for layer, lanes in policy.lanes.items():
        policy.lanes[layer] = lanes_of(Sizes(lanes.sizes.table, rounds, True), policy.place)


def expected(family):
    return alone(family, *PENALTIES, prepare=fill_zeros)


@pytest.mark.parametrize("dispatch", ["static", "exact"])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_nodes_of_two_ranks_give_one_processs_gradients(family, dispatch):
    words = flags(family, *PENALTIES, FOUR, NODES, ROOMY, f"{P}expert_dispatch={dispatch}")
    assert_same_training(observe(4, words, 2, fill_zeros), expected(family))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode", "more"),
    [
        ("deepseek_v3", "full", []),
        ("gpt_oss", "experts", []),
        ("gpt_oss", "op", ["--compile.enable", "--compile.backend=aot_eager"]),
    ],
)
def test_two_nodes_hold_under_recomputation_and_the_compiler(family, mode, more):
    words = flags(family, *PENALTIES, FOUR, NODES, ROOMY, *recompute(mode), *more)
    assert_same_training(observe(4, words, 1, fill_zeros), expected(family))


@pytest.mark.slow
@pytest.mark.parametrize(("rounds", "more"), [(1, []), (3, []), (3, [NODES, *recompute("full")])])
@pytest.mark.parametrize("family", FAMILIES)
def test_lean_layers_and_rounds_give_one_processs_gradients(family, rounds, more):
    words = flags(family, *PENALTIES, FOUR, ROOMY, *more)
    actual = observe(4, words, 1, functools.partial(lean, rounds))
    assert_same_training(actual, expected(family))
    assert not actual.reports[0].replayed


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], [NODES]], ids=["one hop", "two hops"])
@pytest.mark.parametrize(("family", "top_k"), [("gpt_oss", 1), ("deepseek_v3", 2)])
def test_a_collapsed_router_is_replayed_once_and_then_runs_in_rounds(family, top_k, more):
    model = f"--model.args.top_k={top_k}", *PENALTIES
    actual = observe(4, flags(family, *model, FOUR, *more), 3, collapse)
    one = observe(1, flags(family, *model), 3, collapse)
    assert [report.replayed for report in actual.reports] == [True, False, False]
    for ours, theirs in zip(actual.reports, one.reports, strict=True):
        np.testing.assert_allclose(ours.squares, theirs.squares, rtol=2e-4, atol=1e-12)
    np.testing.assert_allclose(actual.reports[0].squares, one.reports[0].squares, 2e-5, 1e-14)


def test_the_reference_experts_get_every_token():
    words = flags("gpt_oss", *PENALTIES, FOUR, "--kernels.experts=reference")
    assert_same_training(observe(4, words, 1, fill_zeros), expected("gpt_oss"))


def logits_after_a_step(words):
    config = load_config(None, words)
    state = make_state(config)
    train_step(state, random_batch(config, state.world, 1), 0.0, {})
    tokens = torch.randint(256, (32, 16), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return state.model(tokens)


def test_a_forward_between_steps_drops_no_token_of_a_larger_batch():
    split = on_ranks(4, logits_after_a_step, flags("gpt_oss", FOUR))[0]
    assert relative_gap(split, on_ranks(1, logits_after_a_step, flags("gpt_oss"))[0]) < 1e-5


def transfers_begun_and_awaited(words):
    config = load_config(None, words)
    state = make_state(config)
    with (
        mock.patch.object(Exchange, "start", autospec=True, side_effect=Exchange.start) as start,
        mock.patch.object(Flight, "wait", autospec=True, side_effect=Flight.wait) as wait,
    ):
        forward_backward(state, random_batch(config, state.world, 1), {})
    return start.call_count, wait.call_count


def test_a_recomputation_leaves_no_transfer_unawaited_where_the_experts_get_no_gradient():
    adapted = "--lora.rank=4", "--lora.targets=shared_experts", *recompute("full")
    begun, awaited = on_ranks(4, transfers_begun_and_awaited, flags("deepseek_v3", FOUR, *adapted))[
        0
    ]
    assert begun == awaited > 0


def node_size(sizes):
    """`sizes` has each rank's local rank and its node's number of ranks."""
    return ranks_on_every_node(RankInfo(dist.get_rank(), 4, *sizes[dist.get_rank()]))


@pytest.mark.parametrize(
    ("sizes", "found"),
    [
        ([(0, 2), (1, 2), (0, 2), (1, 2)], 2),
        ([(0, 3), (1, 3), (2, 3), (0, 1)], None),
        ([(0, 2), (0, 2), (1, 2), (1, 2)], None),
    ],
    ids=["equal", "unequal", "dealt in turn"],
)
def test_all_ranks_agree_whether_the_nodes_allow_two_hops(sizes, found):
    assert on_ranks(4, node_size, sizes) == [found] * 4
