import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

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
from titanlite.nn.context import ForwardContext
from titanlite.ops.backends import Kernels
from titanlite.parallel.exchange import collectives
from titanlite.parallel.expert_parallel import AllToAllDispatcher, visit_chance
from titanlite.train.step import forward_backward

ALL_TO_ALL = collectives.all_to_all_single.default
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
    """Records the all-to-alls, their waits and the matmuls with their weights' shapes."""

    def __init__(self):
        super().__init__()
        self.events, self.travelling = [], {}

    def run(self, func, args, kwargs):
        out = func(*args, **kwargs)
        if func is ALL_TO_ALL:
            kind = "sizes" if args[0].dtype == torch.int64 else args[0].shape[1]
            self.travelling[out.data_ptr()] = kind
            self.events.append(("send", kind))
        elif func is collectives.wait_tensor.default and out.data_ptr() in self.travelling:
            self.events.append(("wait", self.travelling.pop(out.data_ptr())))
        elif func is torch.ops.aten.mm.default:
            self.events.append(("mm", tuple(args[1].shape)))
        return out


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

    assert sends("none").count(32) == 2 * 4  # Out and home, forward and backward.
    assert sends("op") == sends("experts") == sends("none")
    assert len(sends("full")) > len(sends("none"))


@pytest.mark.parametrize("dispatch", ["static", "exact"])
def test_shared_experts_compute_between_the_send_and_the_wait(dispatch):
    events = deepseek_traffic(dispatch, "none")[0]
    between = events[events.index(("send", 32)) : events.index(("wait", 32))]
    assert [shape for event, shape in between if event == "mm"] == [(32, 2 * 16), (16, 32)]


def dispatcher(factor):
    """Four experts a rank, and a token on a given rank half of the time."""
    return AllToAllDispatcher(
        dist.group.WORLD.group_name, dist.get_world_size(), dist.get_rank(), 4, 0.5, factor
    )


def arrivals(ids, exact, factor=2.0):
    """Token t of rank r is the number 10 r + t + 1. Returns the tokens that experts here get."""
    x = torch.arange(1.0, len(ids) + 1)[:, None] + 10 * dist.get_rank()
    ids = torch.tensor(ids)
    context = ForwardContext(Kernels(0, ""), exact_dispatch=exact)
    got = dispatcher(factor).dispatch(x, ids, torch.ones(ids.shape), context).wait()
    overflow = context.outputs.stats["overflow"]
    return got.x[(got.ids < 4).any(1), 0].tolist(), len(got.x), bool(overflow)


@pytest.mark.parametrize(("exact", "rows"), [(True, [4, 4]), (False, [6, 6])])
def test_a_token_crosses_to_a_rank_once_however_many_of_its_experts_live_there(exact, rows):
    got = on_ranks(2, arrivals, [[0, 1, 2], [3, 4, 5], [5, 6, 7]], exact)
    assert got == [([1, 2, 11, 12], rows[0], False), ([2, 3, 12, 13], rows[1], False)]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("ids", "overflows"),
    [
        ([[0, 1], [2, 3], [4, 5], [6, 7]], False),  # Exactly full: 2 rows a peer, 8 pairs a rank.
        ([[0, 4], [1, 5], [2, 6], [3, 7]], True),  # The pairs fit, and the rows do not.
    ],
)
def test_too_many_rows_raise_the_flag(ids, overflows, exact):
    assert [got[2] for got in on_ranks(2, arrivals, ids, exact, 1.0)] == [overflows] * 2


@pytest.mark.parametrize("exact", [False, True])
def test_too_many_pairs_raise_the_flag_although_the_rows_fit(exact):
    assert [got[2] for got in on_ranks(2, arrivals, [[0, 1], [2, 3]], exact, 1.5)] == [True, False]


@pytest.mark.parametrize(
    ("flavor", "peers", "within"),  # With groups of experts, it is an estimate.
    [("16B", 4, 0.01), ("16B", 32, 0.01), ("671B", 4, 0.2), ("671B", 8, 0.1), ("671B", 32, 0.1)],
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


def compiled_and_eager_gradients():
    def layer(x, ids, scores):
        sent = way.dispatch(x, ids, scores, ForwardContext(Kernels(0, "")))
        got = sent.wait()
        return sent.combine(got.x * (got.scores * (got.ids < 4)).sum(1, keepdim=True))

    torch.manual_seed(dist.get_rank())
    way, ids = dispatcher(2.0), torch.rand(6, 8).topk(2).indices
    x, scores = torch.rand(6, 8, requires_grad=True), torch.rand(6, 2, requires_grad=True)
    ways = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer
    return [torch.autograd.grad(f(x, ids, scores).square().sum(), (x, scores)) for f in ways]


def test_static_dispatch_compiles_as_one_graph():
    for compiled, eager in on_ranks(2, compiled_and_eager_gradients):
        torch.testing.assert_close(compiled, eager)
