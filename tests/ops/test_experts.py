import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.devices import DEVICES, assert_matches, normal
from tests.support.operators import StrictGroupedMm, Trace
from titanlite.ops.backends import Kernels
from titanlite.ops.experts import grouped
from titanlite.ops.experts.routed import (
    ExpertWeights,
    Options,
    experts_backward,
    experts_forward,
    reference_experts,
    routed_experts,
)
from titanlite.ops.experts.rows import TorchRows

TOKENS, TOP_K, EXPERTS, DIM, HIDDEN = 21, 3, 6, 40, 16
ROWS = TOKENS * TOP_K + EXPERTS  # With room for a blank row for each expert.
ORDER = torch.rand(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(0)).argsort()
ROUTINGS = {
    "spread": (ORDER[:, :TOP_K], None),
    "idle": (torch.tensor([4, 1, 2]).repeat(TOKENS, 1), None),
    "all_on_one": (torch.full((TOKENS, 1), 3), None),
    # An id of EXPERTS marks a pair whose expert lives on another rank.
    "absent": (ORDER[:, :TOP_K].where(ORDER[:, :TOP_K] % 2 == 1, EXPERTS), 45),
    "mostly_absent": (ORDER[:, :TOP_K].where(ORDER[:, :TOP_K] % 3 == 1, EXPERTS), 24),
    "exactly_full": (torch.tensor([0, EXPERTS, 5]).repeat(TOKENS, 1), 2 * TOKENS),
    "room_to_spare": (ORDER[:, :TOP_K], 1000),
    "all_absent": (torch.full((TOKENS, TOP_K), EXPERTS), 8),
}


def inputs(device, ids, biased=True):
    weights = [(EXPERTS, 2 * HIDDEN, DIM), (EXPERTS, DIM, HIDDEN)]
    biases = [shape[:2] if biased else None for shape in weights]
    x, scores, *rest = normal(device, (TOKENS, DIM), ids.shape, *weights, *biases)
    if device != "cpu":
        # Eighths add exactly in bf16, so both sides agree on what the clamp cuts off.
        for tensor in (x, rest[0], rest[2])[: 2 + biased]:
            tensor.data.round_().clamp_(-1, 1)
    return [x.detach().div(8).requires_grad_(), scores.detach().float().requires_grad_(), *rest]


def compare(tensors, ids, capacity, workspace, limit):
    ids = ids.to(tensors[0].device)
    options = {"kernels": Kernels(workspace, ""), "limit": limit, "capacity": capacity}
    return assert_matches(
        lambda x, scores, *w: routed_experts(x, ids, scores, ExpertWeights(*w), **options),
        lambda x, *rest: reference_experts(x, ids, *rest, limit),
        tensors,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("workspace", "biased"), [(2**20, 0), (2**20, 1), (4500, 0), (900, 1)])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts_match_the_reference_with_nan_in_all_padding(routing, workspace, biased, device):
    ids, capacity = ROUTINGS[routing]
    with StrictGroupedMm() as strict:
        found = compare(inputs(device, ids, biased), ids, capacity, workspace, 0.95 * biased)
    assert strict.checked >= 6
    idle = [expert for expert in range(EXPERTS) if expert not in ids]
    assert not any(gradient[idle].any() for gradient in found[3:])


@pytest.mark.parametrize(("routing", "gathers"), [("mostly_absent", 2), ("absent", 3)])
def test_the_input_is_sorted_once_if_that_takes_little_memory(routing, gathers):
    ids, capacity = ROUTINGS[routing]
    x, scores, *weights = inputs("cpu", ids)
    options = {"kernels": Kernels(2**20, ""), "capacity": capacity}
    with mock.patch.object(TorchRows, "gather", autospec=True, side_effect=TorchRows.gather):
        routed_experts(x, ids, scores, ExpertWeights(*weights), **options).sum().backward()
        assert TorchRows.gather.call_count == gathers


@pytest.mark.parametrize("training", [False, True])
def test_only_training_multiplies_an_idle_experts_weights(training):
    ids, _ = ROUTINGS["idle"]
    x, scores, *weights = inputs("cpu", ids)
    with torch.set_grad_enabled(training), mock.patch.object(F, "grouped_mm", wraps=F.grouped_mm):
        routed_experts(x, ids, scores, ExpertWeights(*weights), kernels=Kernels(2**20, ""))
        ends = F.grouped_mm.call_args.kwargs["offs"]
    idle = int(training)
    assert grouped.counts_of(ends).tolist() == [idle, TOKENS, TOKENS, idle, TOKENS, idle]


@pytest.mark.parametrize("device", DEVICES)
def test_each_subset_of_gradients_is_right(device):
    ids, capacity = ROUTINGS["absent"]
    for needs in filter(any, itertools.product([False, True], repeat=6)):
        tensors = [t.requires_grad_(n) for t, n in zip(inputs(device, ids), needs, strict=True)]
        compare(tensors, ids, capacity, 4500, 0.95)


def test_bf16_is_close_to_the_fp32_reference():
    ids, _ = ROUTINGS["spread"]
    tensors = inputs("cpu", ids)
    halved = [t if t is tensors[1] else t.detach().bfloat16().requires_grad_() for t in tensors]
    compare(halved, ids, None, 2000, 0.0)


def traced(workspace, frozen=False):
    ids, _ = ROUTINGS["spread"]
    x, scores, *weights = inputs("cpu", ids)
    weights = [w.requires_grad_(not frozen) for w in weights]
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with Trace() as trace, hooks:
        out = routed_experts(
            x, ids, scores, ExpertWeights(*weights), kernels=Kernels(workspace, "")
        )
        before = [t.clone() for t in saved]
        out.sum().backward()
    # The pre-activation's padding is unwritten memory, and may hold NaN.
    torch.testing.assert_close(saved, before, rtol=0, atol=0, equal_nan=True)
    return [t for t in saved if all(t is not w for w in weights)], trace.calls


@pytest.mark.parametrize("frozen", [False, True])
def test_backward_keeps_the_input_the_pre_activation_the_scores_and_index_maps(frozen):
    saved, calls = traced(2**20, frozen)
    floats = [t.shape for t in saved if t.is_floating_point()]
    assert floats == [(TOKENS, DIM), (TOKENS, TOP_K), (ROWS, 2 * HIDDEN)][frozen:]
    assert all(t.numel() <= ROWS for t in saved if not t.is_floating_point())
    # Two forward, two for the input, and one for each of w13, w2 and b13: none is recomputed.
    assert sum(op is torch.ops.aten._grouped_mm for op, _ in calls) == (4 if frozen else 7)


@pytest.mark.parametrize(("workspace", "exists"), [(2**20, True), (4500, False)])
def test_a_row_per_pair_at_full_width_exists_only_if_it_fits_the_workspace(workspace, exists):
    shapes = {tuple(shape) for _, results in traced(workspace)[1] for shape in results}
    assert bool(shapes & {(ROWS, DIM), (TOKENS, TOP_K, DIM)}) == exists


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("counts", [[3, 1, 4, 2], [0, 7, 0, 0], [0, 0, 0, 1]])
def test_padding_the_counts_equals_padding_the_expanded_bias(counts, padding, device):
    rows, counts = sum(counts) + padding, torch.tensor(counts, dtype=torch.int32, device=device)

    def expand_then_pad(bias):
        return F.pad(bias.repeat_interleave(counts, dim=0), (0, 0, 0, padding))

    bias, grad = normal(device, (4, 8), (rows, 8))
    expand = functools.partial(grouped.expand_bias, counts=counts, rows=rows)
    assert torch.equal(expand(bias), expand_then_pad(bias))
    assert_matches(expand, expand_then_pad, [bias])
    exact = bias.detach().float().requires_grad_()
    (expected,) = torch.autograd.grad(expand_then_pad(exact), exact, grad.float())
    grad = grad.detach()
    grad[rows - padding :] = torch.nan
    with StrictGroupedMm():
        actual = grouped.sum_by_expert(grad, counts.cumsum(0, dtype=torch.int32))
    torch.testing.assert_close(actual, expected.to(actual))


@pytest.mark.parametrize("device", DEVICES)
def test_the_custom_ops_agree_with_their_schemas_and_fake_kernels(device):
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for routing, saves in (("spread", False), ("absent", False), ("absent", True)):
        ids, capacity = ROUTINGS[routing]
        ids = ids.to(device)
        x, scores, w13, w2, b13, b2 = inputs(device, ids)
        args = (x, ids, scores, w13, w2, b13, b2, [])
        options = Options(1.0, capacity, 2**20, "grouped_mm", "", "", False, True, saves)._asdict()
        torch.library.opcheck(experts_forward, args, options, test_utils=checks)
        out, sorted_input, pre, *order = experts_forward(*args, **options)
        x = sorted_input if saves else x
        saved = [t.detach() for t in (x, ids, scores, w13, w2, b13, b2, pre.nan_to_num(), *order)]
        args = (out.detach(), saved, [], ["x", "scores", *ExpertWeights._fields])
        torch.library.opcheck(experts_backward, args, options, test_utils=checks)
