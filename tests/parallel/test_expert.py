import functools
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.jobs import (
    MOE_FAMILIES,
    assert_same_training,
    flags,
    make_state,
    observe,
    random_batch,
)
from tests.support.operators import Descending, StrictGroupedMm
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.models import resolve
from titanlite.parallel.collectives import ops
from titanlite.parallel.experts.sizes import visit_chance
from titanlite.train.passes import forward_backward

ACCUMULATE = "--training.local_batch_size=1"
PENALTIES = ("--moe.aux_loss_coeff=0.1", "--moe.z_loss_coeff=0.1")


def split(degree, dispatch="static", replicas=1, factor=4):
    """At this capacity factor nothing can overflow."""
    return [
        f"--parallelism.expert_parallel_degree={degree}",
        f"--parallelism.data_parallel_replicate_degree={replicas}",
        f"--parallelism.expert_dispatch={dispatch}",
        f"--parallelism.expert_capacity_factor={factor}",
    ]


def recompute(mode):
    if mode in ("none", "full"):
        return [f"--activation_checkpoint.mode={mode}"]
    option = f"--activation_checkpoint.selective_ac_option={mode}"
    return ["--activation_checkpoint.mode=selective", option]


@functools.cache
def alone(family, *more, prepare=None):
    return observe(1, flags(family, *more), 2, prepare)


def assert_same_bits(actual, expected):
    assert actual.losses == expected.losses
    for name, gradient in expected.gradients.items():
        assert torch.equal(actual.gradients[name], gradient), name


@pytest.mark.parametrize(
    ("degree", "replicas", "dispatch"),
    [(1, 1, "static"), (1, 2, "exact")]
    + [(*layout, way) for layout in [(2, 1), (4, 1), (2, 2)] for way in ("static", "exact")],
)
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_raw_gradients_and_their_norm_equal_one_process(family, degree, replicas, dispatch):
    actual = observe(4, flags(family, *PENALTIES, *split(degree, dispatch, replicas)), 2)
    assert_same_training(actual, alone(family, *PENALTIES))
    exact = dispatch == "exact" and degree > 1
    assert [report.exact_dispatch for report in actual.reports] == [exact] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dispatch", "replicas"), [("deepseek_v3", "static", 1), ("gpt_oss", "exact", 2)]
)
def test_accumulated_steps_repeat_bit_for_bit_in_every_checkpointing_mode(
    family, dispatch, replicas
):
    words = flags(family, *PENALTIES, ACCUMULATE, *split(2, dispatch, replicas))
    first = observe(4, words, 1)
    assert_same_training(first, alone(family, *PENALTIES))
    for mode in ("none", "full", "2", "op", "experts"):
        assert_same_bits(observe(4, [*words, *recompute(mode)], 1), first)


def collapse(state):
    for router in state.model.routers.values():
        router.expert_bias[: router.config.top_k] = 100


@pytest.mark.parametrize("dispatch", ["static", "exact"])
@pytest.mark.parametrize(("family", "top_k"), [("gpt_oss", 1), ("deepseek_v3", 2)])
def test_a_collapsed_router_leaves_ranks_with_no_token_and_the_gradients_right(
    family, top_k, dispatch
):
    more = (f"--model.args.top_k={top_k}", *PENALTIES)
    actual = observe(4, flags(family, *more, *split(4, dispatch)), 2, collapse)
    assert not actual.reports[0].expert_load[:, top_k:].any()
    assert_same_training(actual, alone(family, *more, prepare=collapse))


def gradients_with_cudas_garbage(words, exact):
    config = load_config(None, words)
    state = make_state(config)
    collapse(state)
    with StrictGroupedMm():
        return forward_backward(state, random_batch(config, state.world, 1), {}, exact).read()


@pytest.mark.parametrize("exact", [False, True])
def test_padding_that_cuda_leaves_unwritten_reaches_no_gradient(exact):
    report = on_ranks(4, gradients_with_cudas_garbage, flags("gpt_oss", *split(4)), exact)[0]
    expected = alone("gpt_oss", prepare=collapse).reports[0]
    np.testing.assert_allclose(report.squares, expected.squares, rtol=1e-5)


class Traffic(Descending):
    """Records the all-to-alls by their rows' width, and the exchanges of sizes."""

    def __init__(self):
        super().__init__()
        self.events = []

    def run(self, func, args, kwargs):
        if func is torch.ops.c10d.alltoall_base_.default:
            self.events.append(("send", args[1].shape[1]))
        elif func is ops.all_gather_into_tensor.default and args[0].dtype == torch.int64:
            self.events.append(("send", "sizes"))
        return func(*args, **kwargs)


def traffic(words):
    """The events of one pass, and how often it copied to the host."""
    config = load_config(None, words)
    state = make_state(config)
    batch = random_batch(config, state.world, 1)
    # In a first pass the ranks also agree on the names of their metrics, over the CPU's group.
    forward_backward(state, batch, {}, state.dispatch.exact)
    copies = []
    counting = mock.patch.object(torch.Tensor, "cpu", lambda t: copies.append(t.shape) or t)
    with Traffic() as seen, counting:
        forward_backward(state, batch, {}, state.dispatch.exact)
    return seen.events, len(copies)


@functools.cache
def deepseek_traffic(dispatch, mode):
    """Two MoE layers of width 32, whose shared expert has width 16."""
    return on_ranks(2, traffic, flags("deepseek_v3", *split(2, dispatch), *recompute(mode)))[0]


@pytest.mark.parametrize("mode", ["none", "full", "op", "experts"])
@pytest.mark.parametrize(("dispatch", "reads"), [("static", 0), ("exact", 2)])
def test_only_exact_dispatch_reads_the_host_and_once_a_layer(dispatch, reads, mode):
    events, copies = deepseek_traffic(dispatch, mode)
    assert (copies, events.count(("send", "sizes"))) == (reads, reads)


@pytest.mark.parametrize("dispatch", ["static", "exact"])
def test_per_op_checkpointing_repeats_no_all_to_all(dispatch):
    def sends(mode):
        return [kind for event, kind in deepseek_traffic(dispatch, mode)[0] if event == "send"]

    assert sends("none").count(32) == 2 * 2 * 4  # Two pieces, out and home, forward and backward.
    assert sends("op") == sends("experts") == sends("none")
    assert len(sends("full")) > len(sends("none"))


@pytest.mark.parametrize(
    ("flavor", "peers", "within"),  # With groups of experts, it is an estimate.
    [("16B", 4, 0.01), ("16B", 32, 0.01), ("671B", 4, 0.1), ("671B", 8, 0.1), ("671B", 32, 0.1)],
)
def test_the_expected_load_is_near_what_random_scores_give(flavor, peers, within):
    words = ["--model.name=deepseek_v3", f"--model.flavor={flavor}"]
    shape = resolve(load_config(None, words))[1]
    scores = torch.rand(4096, shape.num_experts, generator=torch.Generator().manual_seed(0))
    groups = shape.num_expert_groups, shape.num_limited_groups, shape.group_top
    ranks = (
        torch.ops.titanlite.choose_experts(scores, shape.top_k, *groups)
        * peers
        // shape.num_experts
    )
    seen = torch.zeros(4096, peers).scatter_(1, ranks, 1.0).mean().item()
    assert visit_chance(shape, peers) == pytest.approx(seen, rel=within)
