"""The kernels that quantise the values they make, against torchao's quantisers."""

import contextlib
import itertools

import numpy as np
import pytest
import torch

from tests.support.interpreter import interpreted, on_device
from tests.support.quantized import RECIPES, looped_experts, software_card, torchao_quantize
from tests.support.quantized_cases import (
    adapters,
    assert_all_close,
    bits,
    differentiate,
    experts,
    experts_case,
    hard_values,
    routing,
)

pytest.importorskip("triton")


@contextlib.contextmanager
def as_on_a_card():
    from tests.dry_gpu.interpreter import converting_to_fp8_as_a_card

    with software_card(), converting_to_fp8_as_a_card(), np.errstate(all="ignore"):
        yield


def _both_forms(device, recipe):
    from titanlite.ops.triton.quantize import Groups, Maker, Wanted, quantized
    from titanlite.ops.triton.quantize_kernels import gather_8_bits_kernel

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    hard = hard_values(dtype).repeat(4, 1)
    for x in (hard, hard.T.contiguous()):
        source = torch.cat([x, torch.full_like(x[:32], torch.nan)]).to(device)
        ends, owners = (torch.tensor(each, device=device).int() for each in ([96], [0] * 8))
        maker = Maker(gather_8_bits_kernel, (source, None, 96), {"N": 96})
        with as_on_a_card():
            wanted = Wanted(96, rows=True, columns=True)
            ((_, rows, columns),) = quantized(maker, Groups(128, ends, owners, 128), recipe, wanted)
        column_scales = columns.scale[0, :, :3] if recipe == "mxfp8" else columns.scale.T
        found = (rows.data[:96], rows.scale[:96]), (columns.data[0, :, :96], column_scales)
        for (data, scale), values in zip(found, (x, x.T), strict=True):
            their_data, their_scale = torchao_quantize(values, recipe)
            assert torch.equal(bits(data.cpu()), bits(their_data))
            assert torch.equal(bits(scale.cpu()), bits(their_scale.expand(scale.shape)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_rows_and_columns_are_torchaos_bit_for_bit(recipe, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no 8-bit floats")
    on_device(device, _both_forms, recipe)


def fused(recipe, tensors, grad, **options):
    with as_on_a_card():
        layer = experts(recipe, emulate=False, backend="grouped_triton", **options)
        return differentiate(layer, tensors, grad)


ROUTINGS = {"uneven": routing(), "all on one": torch.tensor([[3, 7]]).repeat(len(routing()), 1)}


def _layer(recipe, workspace, name):
    *tensors, grad = experts_case()
    found = fused(recipe, tensors, grad, workspace=workspace, ids=ROUTINGS[name])
    x, *rest = (t.detach() for t in (*tensors, grad))
    assert_all_close(found, looped_experts(x, ROUTINGS[name], *rest, recipe, 1.5))
    assert not any(gradient[[0, -1]].any() for gradient in found[3:])


@pytest.mark.parametrize(
    ("workspace", "name"), [(2**22, "uneven"), (2**17, "uneven"), (2**22, "all on one")]
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_layer_equals_a_loop_over_its_experts(recipe, workspace, name):
    interpreted(_layer, recipe, workspace, name)


def _partly_frozen(recipe, needs_x, trains, has_adapters):
    *tensors, grad = experts_case()
    for tensor, needed in zip(tensors, (needs_x, True, *[trains] * 4), strict=True):
        tensor.requires_grad_(needed)
    tensors += adapters() if has_adapters else []
    assert_all_close(fused(recipe, tensors, grad), differentiate(experts(recipe), tensors, grad))


@pytest.mark.parametrize(
    ("recipe", "case"),
    list(zip(itertools.cycle(RECIPES), itertools.product([True, False], repeat=3))),
)
def test_frozen_inputs_and_adapters_get_the_gradients_of_pytorchs_path(recipe, case):
    interpreted(_partly_frozen, recipe, *case)


def _spoilt(recipe, bad):
    for spoilt, results in {0: [0, 3], 3: [0, 1], -1: [1, 3, 4]}.items():
        tensors = experts_case()
        tensors[spoilt].data[3].view(-1)[7] = bad
        found = fused(recipe, tensors[:-1], tensors[-1])
        assert not any(found[n].isfinite().all() for n in results)


@pytest.mark.slow
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_nan_or_an_infinity_is_never_hidden(recipe, bad):
    interpreted(_spoilt, recipe, bad)
