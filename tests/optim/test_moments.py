from unittest import mock

import pytest
import torch

from tests.support.devices import DEVICES
from tests.support.interpreter import on_device
from tests.support.jobs import relative_gap
from tests.support.saves import saving, succeed, tensors
from titanlite.ops.backends import Kernels
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.rounding import Noise, round_into


def rounded(values, key, backend="torch", stride=None):
    out = torch.empty_like(values, dtype=torch.bfloat16)
    round_into(out, values, Noise(key, values.shape[-1], stride or values.shape[-1]), backend)
    return out


@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(sign):
    found = sign * rounded(torch.full((2**16,), sign * (1 + 0.3 / 128)), key=5).float()
    assert set(found.tolist()) == {1, 1 + 1 / 128}
    assert (found > 1).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert torch.equal(rounded(found, key=6).float(), found)


def test_a_decay_that_rounding_to_nearest_would_lose_adds_up():
    moment = torch.ones(4096, dtype=torch.bfloat16)
    for step in range(200):
        moment = rounded(moment.float() * 0.999, key=step * 7_654_321)
    assert moment.float().mean().item() == pytest.approx(0.999**200, rel=0.005)


def _shards_round_as_the_whole(device, backend):
    values = torch.randn(6, 1000, generator=torch.Generator().manual_seed(0))
    key = 2**62 + 2**31 - 3000
    expected = rounded(values, key)
    assert torch.equal(rounded(values.to(device), key, backend).cpu(), expected)
    shard = values[2:5, 300:750].contiguous().to(device)
    assert torch.equal(rounded(shard, key + 2300, backend, 1000).cpu(), expected[2:5, 300:750])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_backend_rounds_a_shard_as_pytorch_rounds_the_whole(backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    on_device(device, _shards_round_as_the_whole, backend)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_moments_in_bf16_are_saved_so_and_follow_those_in_fp32(name, tmp_path):
    for dtype in ("float32", "bfloat16"):
        words = f"--optimizer.name={name}", f"--optimizer.moment_dtype={dtype}"
        succeed(saving(tmp_path / dtype, *words, steps=2))
    wide, narrow = tensors(tmp_path / "float32", 2), tensors(tmp_path / "bfloat16", 2)
    moments = [key for key in wide if key.startswith("optimizer.") and "wk.bias" not in key]
    assert {narrow[key].dtype for key in moments} == {torch.bfloat16}
    assert 0 < max(relative_gap(narrow[key].float(), wide[key]) for key in moments) < 0.01


def _fused_update_passes_its_check(device):
    checker, kernels = (
        Checker(Sizes(), torch.device(device), torch.float32),
        Kernels(1, "", update="triton"),
    )
    assert checker.problem("update", kernels) is None
    with mock.patch("titanlite.ops.triton.adam.arguments_of", lambda noise: (0, noise.run, None)):
        assert "updated wrongly" in checker.problem("update", kernels)


@pytest.mark.parametrize("device", DEVICES)
def test_tritons_adam_rounds_as_the_plain_one_does(device):
    pytest.importorskip("triton")
    on_device(device, _fused_update_passes_its_check)
