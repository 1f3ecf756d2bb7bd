"""The kernels around the experts' matmuls, each alone. test_triton.py has the whole layer."""

import pytest
import torch

from tests.support.devices import DEVICES, normal
from tests.support.interpreter import on_device
from tests.support.jobs import relative_gap
from titanlite.ops.backends import Kernels
from titanlite.ops.experts import grouped
from titanlite.ops.experts.adapted import Adapters
from titanlite.ops.experts.routed import ExpertWeights, routed_experts
from titanlite.ops.experts.routing import choose_experts
from titanlite.ops.experts.rows import sum_present
from titanlite.ops.experts.spread import Room, spread
from titanlite.ops.experts.stages import sort_of
from titanlite.ops.quant.formats import Precision
from titanlite.ops.swiglu import reference_swiglu

pytest.importorskip("triton")


def random_ids(device, tokens, top_k, choices):
    draws = torch.randint(len(choices), (tokens, top_k), generator=torch.Generator().manual_seed(0))
    return torch.tensor(choices)[draws].to(device)


def _sort_on_paper(device):
    # Expert 1 is idle and gets the blank row 2. The id 3 is absent, and points at the last row.
    ids = torch.tensor([[2, 0], [3, 2], [0, 2]], device=device)
    pairs, slots, ends = sort_of("triton")(ids, 3, 5)
    assert (slots.tolist(), ends.tolist()) == ([[3, 0], [8, 4], [1, 5]], [2, 3, 6])
    assert pairs[[0, 1, 3, 4, 5]].tolist() == [1, 4, 0, 3, 5]


@pytest.mark.parametrize("device", DEVICES)
def test_the_sort_gives_the_order_worked_out_on_paper(device):
    on_device(device, _sort_on_paper)


def _sort(device, choices, capacity, align, training):
    ids = random_ids(device, 1501, 3, choices)
    found = sort_of("triton")(ids, 4, capacity, align, training)
    wanted = grouped.sort_pairs(ids, 4, capacity, align, training)
    assert torch.equal(found.slots, wanted.slots)
    assert torch.equal(found.ends, wanted.ends)
    assert found.pairs.shape == wanted.pairs.shape
    real = wanted.slots[wanted.slots < wanted.ends[-1]]
    assert torch.equal(found.pairs[real], wanted.pairs[real])
    assert 0 <= found.pairs.min() <= found.pairs.max() < ids.numel()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("choices", "capacity", "align", "training"),
    [
        pytest.param([0, 1, 2, 3], None, 1, True, id="spread"),
        pytest.param([2], None, 1, True, id="all on one"),
        pytest.param([0, 3], None, 1, False, id="idle, in inference"),
        pytest.param([0, 2, 4], 3500, 16, True, id="absent and aligned"),
        pytest.param([0, 2, 3, 4], 1500, 1, True, id="overflow"),
        pytest.param([0, 2, 3, 4], 1500, 128, True, id="overflow, aligned"),
        pytest.param([4], 8, 1, True, id="all absent"),
    ],
)
def test_the_sort_equals_pytorchs_over_several_chunks(choices, capacity, align, training, device):
    on_device(device, _sort, choices, capacity, align, training)


def _spread_on_paper(device, backend):
    # Two experts a peer. Peer 1 is this rank, and peer 2 has room for two of its three tokens.
    ids = torch.tensor([[0, 1], [4, 2], [5, 0], [6, 4]], device=device)
    scores = torch.arange(1.0, 9, device=device).view(4, 2)
    room = Room(torch.tensor([1, 2, 1], device=device).int(), 2, 2, own=1, own_rows=2)
    found = spread(ids, scores, 2, room, backend)
    assert found.sources.tolist() == [0, 1, 2, 2, 1, 0]
    assert found.ids.tolist() == [[0, 1], [0, 2], [2, 0], [1, 2], [2, 0], [2, 2]]
    assert found.scores.tolist() == [[1, 2], [3, 0], [0, 6], [5, 0], [0, 4], [0, 0]]
    assert found.slots.tolist() == [[0, 0], [1, 4], [3, 2], [0, 0]]
    assert found.present.tolist() == [[True, False], [True, True], [True, True], [False, False]]
    assert found.demand.tolist() == [[2, 1, 3], [4, 1, 4]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["grouped_mm", "triton"])
def test_tokens_are_spread_over_the_peers_as_worked_out_on_paper(backend, device):
    on_device(device, _spread_on_paper, backend)


def _spread(device, pieces, own):
    ids = random_ids(device, 1201, 3, list(range(13)))
    sizes = [700, 150, 600]
    shared = sum(size for peer, size in enumerate(sizes) if peer != own)
    room = Room(torch.tensor(sizes, device=device).int(), shared, pieces, own, sum(sizes) - shared)
    scores = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)).to(device)
    found, wanted = (spread(ids, scores, 4, room, backend) for backend in ("triton", "grouped_mm"))
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pieces", "own"), [(1, -1), (1, 0), (2, -1)])
def test_the_spread_equals_pytorchs_over_several_chunks(pieces, own, device):
    on_device(device, _spread, pieces, own)


def _choice(device, experts, *choice):
    scores = torch.randn(2, 75, experts, generator=torch.Generator().manual_seed(0))
    scores[0] = scores[0].round()  # Ties, and zeros of both signs.
    scores[1, 0], scores[1, 1], scores[1, 2, 1::3] = -torch.inf, torch.nan, torch.nan
    found = choose_experts(scores.to(device), *choice, "triton")
    assert torch.equal(found.cpu(), choose_experts(scores, *choice))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", [(1, 1, 1, 1, 1), (5, 5, 1, 1, 1), (64, 6, 4, 4, 2), (60, 7, 6, 2, 2), (15, 3, 3, 1, 1)]
)
def test_the_choice_of_experts_equals_that_of_a_stable_sort(case, device):
    on_device(device, _choice, *case)


def _sum(device):
    rows = torch.arange(8.0, device=device) * torch.tensor([[torch.nan], [1], [10]], device=device)
    slots = torch.tensor([[1, 2], [0, 2], [0, 0]], dtype=torch.int32, device=device)
    out = sum_present(rows, slots, slots > 0, "triton")
    assert out.tolist() == [[factor * column for column in range(8)] for factor in (11, 10, 0)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_sum_from_other_ranks_reads_only_the_slots_that_are_present(device):
    on_device(device, _sum)


def _variant(device, recipe, rank):
    experts, dim, hidden = 3, 128, 128
    ids = random_ids(device, 70, 1, [0, 2, experts])
    sizes = [(2 * hidden, dim), (dim, hidden), (2 * hidden,), (dim,)]
    sizes += [(rank, dim), (2 * hidden, rank), (rank, hidden), (dim, rank)] if rank else []
    drawn = normal(device, (len(ids), dim), ids.shape, *((experts, *size) for size in sizes))
    x, scores, *weights = (t.detach() / 4 for t in drawn)
    tensors = [t.requires_grad_() for t in (x, scores.float(), *weights)]
    options = {"capacity": len(ids), "precision": Precision(recipe, emulate=True)}
    options["adapters"] = Adapters(*weights[4:]) if rank else None

    def run(backend):
        kernels = Kernels(2**24, "", backend)
        out = routed_experts(
            x, ids, tensors[1], ExpertWeights(*weights[:4]), kernels=kernels, **options
        )
        return out, *torch.autograd.grad(out, tensors, x.detach())

    # In bf16 the two round in different places, and 8 bits magnify that.
    tolerance = 1e-4 if device == "cpu" else 0.08 if recipe else 0.02
    for found, wanted in zip(run("grouped_triton"), run("grouped_mm"), strict=True):
        assert relative_gap(found.float(), wanted.float()) < tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("recipe", "rank"), [("", 8), ("tensorwise", 0), ("rowwise", 8), ("mxfp8", 0)]
)
def test_lora_and_8_bits_match_pytorchs_path(recipe, rank, device):
    on_device(device, _variant, recipe, rank)


@pytest.mark.cuda
def test_the_last_rows_of_more_than_two_to_the_31_values_are_right():
    from tests.dry_gpu.interpreter import only_last_programs
    from titanlite.ops.triton.rows import TritonRows

    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    count, hidden, last = 2**20 + 2**10, 1024, slice(-16, None)
    pairs = torch.arange(count, dtype=torch.int32, device="cuda")
    order = grouped.Sorted(pairs, pairs[:, None], pairs[-1:] + 1)
    scores, ids = torch.full((count, 1), 0.5, device="cuda"), pairs.new_zeros(count, 1).long()

    def only_last_filled(width):
        values = scores.new_empty(count, width, dtype=torch.bfloat16)
        values[last] = torch.randn(16, width, device="cuda")
        return values

    pre, grad = only_last_filled(2 * hidden), only_last_filled(hidden)
    tiling = grouped.ExpertTiling(order, scores, pre, 0.0, False, 2**40)
    rows, grad_pre = TritonRows(tiling, ids), torch.empty_like(pre)
    with only_last_programs(4):
        assert torch.equal(rows.gather(pre, tiling.all_rows)[last], pre[last])
        weighted = rows.activate(pre, None)
        rows.activate_backward(grad, tiling.all_rows, pre, None, grad_pre, torch.empty_like(grad))
    leaf = pre[last].float().requires_grad_()
    expected = reference_swiglu(*leaf.chunk(2, -1), 0.0) * 0.5
    expected.backward(grad[last].float())
    assert relative_gap(weighted[last].float(), expected) < 1e-2
    assert relative_gap(grad_pre[last].float(), leaf.grad) < 1e-2
