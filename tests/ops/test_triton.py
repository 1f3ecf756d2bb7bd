"""The Triton kernels' values: interpreted on a CPU, and in bf16 on a GPU where there is one."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.devices import DEVICES, assert_matches, normal
from tests.support.interpreter import interpreted, on_device
from tests.support.jobs import (
    MOE_FAMILIES,
    assert_same_training,
    flags,
    metrics,
    observe,
    relative_gap,
)
from tests.support.operators import Trace
from tests.support.runs import train
from titanlite.ops.backends import Kernels
from titanlite.ops.experts import stages
from titanlite.ops.experts.grouped import sort_pairs
from titanlite.ops.experts.routed import ExpertWeights, reference_experts, routed_experts
from titanlite.ops.loss import IGNORE, linear_loss, reference_loss

pytest.importorskip("triton")

# Each is more than one tile of 128, and is no multiple of any tile.
TOKENS, TOP_K, EXPERTS, DIM, HIDDEN = 150, 2, 3, 264, 136
ORDER = torch.rand(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(0)).argsort()
ROUTINGS = {
    "spread": (ORDER[:, :TOP_K], None),
    "idle": (torch.tensor([2, 0]).repeat(TOKENS, 1), None),
    "all_on_one": (torch.full((TOKENS, 1), 1), None),
    # An id of EXPERTS marks a pair whose expert lives on another rank.
    "absent": (ORDER[:, :TOP_K].where(ORDER[:, :TOP_K] > 0, EXPERTS), 280),
    "mostly_absent": (ORDER[:, :TOP_K].where(ORDER[:, :TOP_K] > 1, EXPERTS), 130),
    "all_absent": (torch.full((TOKENS, TOP_K), EXPERTS), 8),
}
BACKENDS = ["triton", "grouped_triton"]
TRITON = ["--kernels.experts=triton", "--kernels.loss=triton"]


@contextlib.contextmanager
def nan_in_fresh_memory():
    """Deterministic mode fills `empty` with NaN, so padding is NaN and so is whatever reads it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(4).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def layer_inputs(device, ids, biased, dim=DIM, hidden=HIDDEN, experts=EXPERTS):
    weights = [(experts, 2 * hidden, dim), (experts, dim, hidden)]
    biases = [shape[:2] if biased else None for shape in weights]
    x, scores, *rest = normal(device, (len(ids), dim), ids.shape, *weights, *biases)
    # Eighths add exactly in any order, so both sides agree on what the clamp cuts off.
    for tensor in (x, rest[0], rest[2])[: 2 + biased]:
        tensor.data.round_().clamp_(-1, 1)
    return [x.detach().div(8).requires_grad_(), scores.detach().float().requires_grad_(), *rest]


def compare_layer(tensors, ids, capacity, limit, workspace=2**24, backend="triton"):
    ids = ids.to(tensors[0].device)
    options = {"kernels": Kernels(workspace, "", backend), "limit": limit, "capacity": capacity}
    with nan_in_fresh_memory():
        return assert_matches(
            lambda x, scores, *w: routed_experts(x, ids, scores, ExpertWeights(*w), **options),
            lambda x, *rest: reference_experts(x, ids, *rest, limit),
            tensors,
        )


def _experts(device, routing, clamped, backend):
    ids, capacity = ROUTINGS[routing]
    tensors = layer_inputs(device, ids, biased=clamped)
    workspace = 2**17 if clamped else 2**24
    found = compare_layer(tensors, ids, capacity, 0.95 * clamped, workspace, backend)
    idle = [expert for expert in range(EXPERTS) if expert not in ids]
    assert not any(gradient[idle].any() for gradient in found[3:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clamped", [False, True], ids=["plain", "biased_clamped_in_blocks"])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_match_the_reference_with_nan_in_all_padding(backend, routing, clamped, device):
    on_device(device, _experts, routing, clamped, backend)


def _many_rows(device):
    ids = torch.tensor([0] * 1100 + [1] * 128 + [3] * 52)[:, None]
    compare_layer(layer_inputs(device, ids, False, dim=8, experts=4), ids, None, 0.0)


@pytest.mark.parametrize("device", DEVICES)
def test_every_tile_is_reached_in_a_grid_of_several_bands(device):
    on_device(device, _many_rows)


def _card_tiles(arch):
    ids, capacity = ROUTINGS["absent"]
    tensors = layer_inputs("cpu", ids, True, dim=128, hidden=72)
    # The interpreter's bf16 matmul is wrong, so fp16 stands in for it.
    halved = [t if t is tensors[1] else t.detach().half().requires_grad_() for t in tensors]
    with mock.patch("titanlite.ops.triton.launch.architecture", return_value=arch):
        compare_layer(halved, ids, capacity, 0.95)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_cards_own_tiles_are_right_in_16_bits(arch):
    interpreted(_card_tiles, arch)


def _loss(device, vocab, training):
    labels = torch.tensor([0, vocab - 1, IGNORE, 7, vocab // 2], device=device)
    x, weight = normal(device, (len(labels), 16), (vocab, 16))
    kernels = Kernels(4 * vocab * 3, "", loss="triton")
    if training:
        assert_matches(
            lambda *tensors: linear_loss(*tensors, labels, 0.3, kernels).total,
            lambda *tensors: reference_loss(*tensors, labels, 0.3).total,
            [x, weight],
        )
        return
    with torch.no_grad():
        expected = reference_loss(x, weight, labels, 0.3).total
        assert relative_gap(linear_loss(x, weight, labels, 0.3, kernels).total, expected) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("vocab", "training"), [(101, True), (9001, True), (9001, False)])
def test_loss_matches_the_reference(vocab, training, device):
    on_device(device, _loss, vocab, training)


def _z_loss(device, backend, compiler):
    labels = torch.tensor([0, 100, IGNORE, 7, 50], device=device)
    kernels = Kernels(4 * 101 * 3, "", loss=backend, loss_compiler=compiler)
    x, weight = normal(device, (len(labels), 16), (101, 16))

    def plain(x, weight):
        z = ((x @ weight.T).logsumexp(-1).square() * (labels != IGNORE)).sum()
        return 0.3 * (F.cross_entropy(x @ weight.T, labels, reduction="sum") + 0.05 * z)

    def fast(x, weight):
        loss, by_token, z, peak = linear_loss(x, weight, labels, 0.3, kernels, 0.05, True)
        logits = (x.float() @ weight.float().T).detach()
        torch.testing.assert_close(by_token, F.cross_entropy(logits, labels, reduction="none"))
        torch.testing.assert_close(peak, logits.max())
        return loss + 0.05 * z

    assert_matches(fast, plain, [x, weight])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kernels", [("triton", ""), ("torch", ""), ("torch", "aot_eager")], ids=str
)
def test_each_kernel_has_the_z_losss_gradient(kernels, device):
    on_device(device, _z_loss, *kernels)


def _in_place(device, vocab):
    from titanlite.ops.triton.loss import cross_entropy

    dtype = torch.float16 if device == "cpu" else torch.bfloat16
    logits = torch.randn(4, vocab, generator=torch.Generator().manual_seed(0)).to(device) * 3 + 200
    labels = torch.tensor([0, 1, vocab // 3, vocab - 1], device=device)
    expected = F.cross_entropy(logits, labels, reduction="none")
    slope = logits.double().softmax(-1) - F.one_hot(labels, vocab)
    losses, grad, _ = cross_entropy(logits, labels, dtype, True)
    assert (grad.data_ptr(), grad.dtype) == (logits.data_ptr(), dtype)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(grad, slope.to(dtype))

    strays = torch.tensor([-1, vocab, 0, 0], device=device)
    losses, *_ = cross_entropy(torch.zeros_like(logits), strays, dtype, False)
    assert losses.isnan().tolist() == [True, True, False, False]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vocab", [101, 9001])
def test_cross_entropy_leaves_a_16_bit_gradient_where_the_logits_were(vocab, device):
    on_device(device, _in_place, vocab)


def test_the_layer_never_gathers_its_input():
    ids = ROUTINGS["spread"][0].to("meta")
    x, scores, *weights = layer_inputs("meta", ids, True)
    kernels = Kernels(2**16, "", "triton")
    stand_ins = {"run": mock.DEFAULT, "architecture": lambda device: "sm_90"}
    with Trace() as trace, mock.patch.multiple("titanlite.ops.triton.launch", **stand_ins):
        out = routed_experts(x, ids, scores, ExpertWeights(*weights), kernels=kernels)
        out.sum().backward()
    assert all(op is not torch.ops.aten._grouped_mm for op, _ in trace.calls)
    assert (TOKENS * TOP_K, DIM) not in [shape for _, shapes in trace.calls for shape in shapes]


@pytest.mark.cuda
def test_offsets_past_two_to_the_31_are_right():
    from tests.dry_gpu.interpreter import only_last_programs

    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    tokens, hidden = 2**20 + 2**10, 1024  # The pre-activation has over 2^31 elements.
    x, scores, w13, w2, *_ = layer_inputs("cuda", torch.zeros(tokens, 1), False, 16, hidden, 1)
    w13, w2 = w13.detach(), w2.detach()
    ids = torch.zeros(tokens, 1, dtype=torch.int64, device="cuda")
    kernels, last = Kernels(2**30, "", "triton"), slice(-64, None)
    # A card runs all programs. The sort needs every one of its own, so PyTorch's stands in for it.
    with only_last_programs(128), mock.patch.object(stages, "sort_of", lambda _: sort_pairs):
        out = routed_experts(x, ids, scores.detach(), ExpertWeights(w13, w2), kernels=kernels)
        expected = reference_experts(
            x[last].float(), ids[last], scores[last], w13.float(), w2.float(), None, None
        )
        grads = [torch.autograd.grad(each.sum(), x)[0][last].float() for each in (out, expected)]
    assert relative_gap(out[last].float(), expected) < 3e-2
    assert relative_gap(*grads) < 3e-2


def _uses_triton(state):
    assert (state.job.kernels.experts, state.job.kernels.loss) == ("triton", "triton")


def _step(family, ranks, more):
    few = ["--training.global_batch_size=2", f"--training.local_batch_size={2 // ranks}"]
    words = flags(family, *few, "--model.args.n_layers=2")
    actual = observe(ranks, [*words, *TRITON, *more], 1, _uses_triton)
    assert_same_training(actual, observe(ranks, words, 1))


@pytest.mark.slow
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_whole_step_matches_pytorchs_kernels(family):
    interpreted(_step, family, 1, [])


@pytest.mark.slow
def test_a_step_matches_with_checkpointing_compiling_and_expert_parallelism():
    more = ["--activation_checkpoint.mode=full", "--parallelism.expert_parallel_degree=2"]
    compiled = ["--compile.enable", "--compile.backend=aot_eager"]
    interpreted(_step, "gpt_oss", 2, more + compiled)


@pytest.mark.cuda
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_training_on_a_gpu_matches_pytorchs_kernels(family, tmp_path):
    short = ["--training.global_batch_size=2", "--model.args.n_layers=2", "--compile.no-enable"]
    plain = ["--kernels.experts=grouped_mm", "--kernels.loss=torch"]
    train(tmp_path / "ours", *short, *TRITON, "--activation_checkpoint.mode=full", family=family)
    train(tmp_path / "plain", *short, *plain, family=family)
    kernels = json.loads((tmp_path / "ours/run.json").read_text())["kernels"]
    assert (kernels["experts"], kernels["loss"]) == ("triton", "triton")
    for ours, theirs in zip(metrics(tmp_path / "ours"), metrics(tmp_path / "plain"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-2)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=5e-2)
