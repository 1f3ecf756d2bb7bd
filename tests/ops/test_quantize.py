import itertools

import pytest
import torch
from torchao.prototype.moe_training.kernels.mxfp8 import quant as torchao_groups
from torchao.prototype.mx_formats.utils import to_blocked

from tests.support.devices import normal
from tests.support.operators import StrictGroupedMm
from tests.support.quantized import (
    E4M3,
    E5M2,
    LINEAR_RECIPES,
    RECIPES,
    Work,
    looped_experts,
    rounded,
    software_card,
    torchao_quantize,
)
from tests.support.quantized_cases import (
    DIM,
    EXPERTS,
    TOKENS,
    adapters,
    assert_all_close,
    bits,
    differentiate,
    experts,
    experts_case,
    hard_values,
    routing,
)
from titanlite.ops.backends import Kernels
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.experts import grouped
from titanlite.ops.experts.quantized import QuantizedMatmuls
from titanlite.ops.experts.routed import reference_experts
from titanlite.ops.loss import linear_loss
from titanlite.ops.quant.formats import Precision, native_recipes, quantize, scale_tiles
from titanlite.ops.quant.linear import quantized_linear

NEEDS = list(itertools.product([True, False], repeat=2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("recipe", "target"), [*((r, E4M3) for r in RECIPES), (RECIPES[0], E5M2)])
def test_values_and_scales_are_torchaos_bit_for_bit(recipe, target, dtype):
    x = hard_values(dtype)
    before = x.clone()
    for part in (x, x.T.contiguous().T, x.view(2, 12, 96), *x.split(1)):
        ours = quantize(part, recipe, target)
        assert ours.data.is_contiguous()
        for actual, expected in zip(ours, torchao_quantize(part, recipe, target), strict=True):
            assert torch.equal(bits(actual), bits(expected))
    assert torch.equal(x, before)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 5), (300, 9)])
def test_scale_tiles_are_torchaos(shape):
    scales = torch.randint(1, 255, (3, *shape), dtype=torch.uint8)
    assert torch.equal(scale_tiles(scales[0]).flatten(), to_blocked(scales[0]))
    expected = torchao_groups.torch_to_blocked_per_group_3d(scales)
    assert torch.equal(scale_tiles(scales).flatten(1), expected)


def test_each_experts_scale_tiles_are_where_torchao_puts_them():
    order = grouped.sort_pairs(routing(), EXPERTS, 2 * TOKENS, 128, training=False)
    assert order.ends.tolist() == [0, 128, 256, 384, 512, 768, 768]
    work = grouped.ExpertTiling(
        order, torch.ones(TOKENS, 2), torch.ones(1, DIM), 0, True, 2**20, 128
    )
    rows = len(order.pairs)
    scales = torch.randint(1, 255, (DIM, rows // 32), dtype=torch.uint8)
    ours = QuantizedMatmuls(work, "", Precision("mxfp8"))._tiles_by_expert(scales)
    theirs, _ = torchao_groups.torch_to_blocked_2d_K_groups(scales, order.ends // 32)
    assert torch.equal(bits(ours)[: 256 * 768 // 32], bits(theirs)[: 256 * 768 // 32])
    scales = torch.randint(1, 255, (rows, 8), dtype=torch.uint8)
    theirs, _ = torchao_groups.torch_to_blocked_2d_M_groups(scales, order.ends)
    assert torch.equal(bits(scale_tiles(scales))[: 768 * 8], bits(theirs[:768]))


def linear_case(tokens=45):
    return normal("cpu", (tokens, 96), (160, 96), (tokens, 160))


def linear(recipe, emulate=True):
    return lambda x, weight: quantized_linear(x, weight, Precision(recipe, emulate))


@pytest.mark.parametrize("emulate", [True, False])
@pytest.mark.parametrize("tokens", [1, 45, 160])
@pytest.mark.parametrize("recipe", LINEAR_RECIPES)
def test_a_linear_is_three_products_each_quantised_from_high_precision(recipe, tokens, emulate):
    *tensors, grad = linear_case(tokens)
    with software_card():
        found = differentiate(linear(recipe, emulate), tensors, grad)
    x, w, grad = (t.detach() for t in (*tensors, grad))
    kind = recipe.removesuffix("_with_gw_hp")
    wide = E5M2 if recipe == "tensorwise" else E4M3
    expected = [
        rounded(x, kind) @ rounded(w, kind).T,
        rounded(grad, kind, wide) @ rounded(w.T, kind).T,
        rounded(grad.T, kind, wide) @ rounded(x.T, kind).T,
    ]
    if kind != recipe:
        expected[1:] = rounded(grad, kind) @ rounded(w.flatten(), kind).view_as(w), grad.T @ x
    assert_all_close(found, expected)


@pytest.mark.parametrize("emulate", [True, False])
@pytest.mark.parametrize("workspace", [2**22, 9000])
@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_equal_a_loop_over_groups_of_0_1_31_32_and_33_rows(recipe, workspace, emulate):
    *tensors, grad = experts_case()
    with StrictGroupedMm(), software_card():  # Both leave NaN in all padding.
        found = differentiate(experts(recipe, emulate, workspace), tensors, grad)
    x, *rest = (t.detach() for t in (*tensors, grad))
    assert_all_close(found, looped_experts(x, routing(), *rest, recipe, 1.5))
    assert not any(gradient[[0, -1]].any() for gradient in found[3:])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_rank_with_no_pairs_gives_zeros(recipe):
    *tensors, grad = experts_case()
    with StrictGroupedMm():
        found = differentiate(experts(recipe, ids=torch.full((TOKENS, 2), EXPERTS)), tensors, grad)
    assert not any(t.any() for t in found)


@pytest.mark.parametrize("workspace", [2**22, 9000])
@pytest.mark.parametrize("recipe", ["", *RECIPES])
def test_expert_adapters_get_the_gradients_of_merged_weights(recipe, workspace):
    *tensors, grad = experts_case()
    for weight in tensors[2:4] if recipe else ():
        # The adapters' terms then dwarf the base's rounding, which the test above accounts for.
        weight.data *= 1e-7

    def merged(x, scores, w13, w2, b13, b2, a13, up13, a2, up2):
        return reference_experts(
            x, routing(), scores, w13 + up13 @ a13, w2 + up2 @ a2, b13, b2, 1.5
        )

    tensors = [t.requires_grad_(n < 2) for n, t in enumerate(tensors)] + adapters()
    with StrictGroupedMm():
        found = differentiate(experts(recipe, workspace=workspace), tensors, grad)
    assert_all_close(found, differentiate(merged, tensors, grad))


@pytest.mark.parametrize("recipe", RECIPES)
def test_adapters_at_zero_leave_a_quantised_base_as_it_is(recipe):
    *tensors, grad = experts_case()
    zeroed = [t.detach().mul(n % 2 == 0).requires_grad_() for n, t in enumerate(adapters())]
    found = differentiate(experts(recipe), tensors + zeroed, grad)
    assert all(map(torch.equal, found, differentiate(experts(recipe), tensors, grad)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_nan_or_an_infinity_is_never_hidden(recipe, bad):
    x = hard_values(torch.float32)
    x[[0, 5, 10], 40] = bad
    assert quantize(x, recipe).dequantize()[[0, 5, 10], 40].isnan().all()
    # For each spoilt input: the results that it enters. The last input is the output's gradient.
    cases = [
        (linear, linear_case, {0: [0, 2], 1: [0, 1], -1: [1, 2]}),
        (experts, experts_case, {0: [0, 3], 2: [0, 1], 3: [0, 1], -1: [1, 3, 4]}),
    ]
    for build, case, reaches in cases:
        for spoilt, results in reaches.items():
            tensors = case()
            tensors[spoilt].data[3].view(-1)[7] = bad
            found = differentiate(build(recipe), tensors[:-1], tensors[-1])
            assert not any(found[n].isfinite().all() for n in results)


def backward_work(function, tensors, grad):
    """The gradients, the work of backward, and the tensors that were saved for it."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = function(*tensors)
    with Work() as work:
        if out.requires_grad:
            out.backward(grad.detach())
    return [t.grad for t in tensors], work, {t.data_ptr() for t in saved}


def assert_remaining_are_bitwise(gradients, full, tensors):
    for gradient, expected, tensor in zip(gradients, full, tensors, strict=True):
        assert torch.equal(gradient, expected) if tensor.requires_grad else gradient is None


@pytest.mark.parametrize(("needs_x", "trains"), NEEDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_linear_quantises_only_what_a_wanted_gradient_needs(recipe, needs_x, trains):
    x, weight, grad = linear_case(64)
    full = differentiate(linear(recipe), [x, weight], grad)[1:]
    tensors = [x.requires_grad_(needs_x), weight.requires_grad_(trains)]
    gradients, work, saved = backward_work(linear(recipe), tensors, grad)
    assert_remaining_are_bitwise(gradients, full, tensors)
    # The gradient by rows and the weight transposed; the gradient by columns and the input transposed.
    expected = [(64, 160), (96, 160)] * needs_x + [(160, 64), (96, 64)] * trains
    assert [(shape[0], torch.Size(shape[1:]).numel()) for shape in work.copies] == expected
    assert work.matmuls == needs_x + trains
    assert (x.data_ptr() in saved) == trains


@pytest.mark.parametrize(("needs_x", "trains"), NEEDS)
@pytest.mark.parametrize("recipe", ["", *RECIPES])
def test_experts_quantise_only_what_a_wanted_gradient_needs(recipe, needs_x, trains):
    x, scores, w13, w2, _, _, grad = experts_case()
    tensors = [x, scores, w13, w2]
    if not recipe:
        tensors = [t if t is scores else t.detach().bfloat16().requires_grad_() for t in tensors]

    def function(*tensors):
        return experts(recipe)(*tensors, None, None)

    full = differentiate(function, tensors, grad)[1:]
    for tensor, needed in zip(tensors, (needs_x, needs_x, trains, trains), strict=True):
        tensor.requires_grad_(needed)
    gradients, work, saved = backward_work(function, tensors, grad)
    assert_remaining_are_bitwise(gradients, full, tensors)
    # Through w2 for any gradient, through w13 for the input's, and one for each weight's.
    assert work.matmuls == (needs_x or trains) + needs_x + 2 * trains
    assert len(work.copies) == 2 * work.matmuls * bool(recipe)
    assert (tensors[0].data_ptr() in saved) == trains


@pytest.mark.parametrize(("needs_x", "trains"), NEEDS)
def test_the_loss_forms_only_the_wanted_gradients(needs_x, trains):
    def function(x, weight):
        return linear_loss(x, weight, torch.arange(45), 0.5, Kernels(2**22, "")).total

    x, weight, _ = linear_case()
    full = differentiate(function, [x, weight], torch.ones(()))[1:]
    tensors = [x.requires_grad_(needs_x), weight.requires_grad_(trains)]
    with Work() as work:
        gradients = backward_work(function, tensors, torch.ones(()))[0]
    assert_remaining_are_bitwise(gradients, full, tensors)
    assert work.matmuls == 1 + needs_x + trains


@pytest.mark.cuda
@pytest.mark.parametrize("of_experts", [False, True])
@pytest.mark.parametrize("recipe", LINEAR_RECIPES)
def test_the_card_agrees_with_the_emulation(recipe, of_experts):
    device = torch.device("cuda")
    if recipe not in native_recipes(device, of_experts):
        pytest.skip("this card lacks the format")
    assert Checker(Sizes(), device, torch.bfloat16).quantized_problem(recipe, of_experts) is None
