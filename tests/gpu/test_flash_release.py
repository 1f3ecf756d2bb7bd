"""FlashAttention-3 behind PyTorch's operators. A stand-in for its package notes what it is given."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.dry_gpu import trace
from titanlite.ops.attention import flash_release
from titanlite.ops.attention.causal import attention
from titanlite.ops.attention.flash import Mask
from titanlite.ops.backends import Kernels, Target, candidates

pytestmark = pytest.mark.dry_gpu


@pytest.fixture
def calls(tmp_path, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("FlashAttention-3 is for Hopper")
    seen = []

    def forward(q, k, v, *rest):
        seen.append(("forward", q.shape[-1], v.shape[-1], rest[4] is not None, *rest[21:24]))
        lse = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
        return q.new_empty(*q.shape[:-1], v.shape[-1]), lse, None, None

    def backward(grad, q, k, v, *rest):
        seen.append(("backward", q.shape[-1], v.shape[-1], rest[5] is not None, *rest[12:15]))

    (tmp_path / "flash_attn_interface.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.ops, "flash_attn_3", SimpleNamespace(fwd=forward, bwd=backward))
    yield seen
    flash_release.activate("flash")
    sys.modules.pop("flash_attn_interface", None)


def launches_flash_2(backend, mask):
    q, k, v = (
        torch.empty(2, 64, 4, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for width in (192, 192, 128)
    )
    kernels = Kernels(2**20, backend)
    lines = trace.of(lambda: attention(q, k, v, None, mask, 0.1, kernels).sum().backward())
    return any("pytorch_flash" in line for line in lines)


def test_it_is_preferred_on_hopper_once_it_is_installed(calls):
    for op in ("attention", "masked_attention"):
        assert candidates(op, Target((9, 0), torch.bfloat16))[0] == "flash3"
        assert "flash3" not in candidates(op, Target((10, 0), torch.bfloat16))


@pytest.mark.parametrize(("window", "packed"), [(0, False), (8, False), (0, True)])
def test_it_gets_the_mask_and_unpadded_values_and_can_be_switched_off(calls, window, packed):
    documents = torch.empty(4, dtype=torch.int32, device="cuda") if packed else None
    mask = Mask(window, documents)
    assert not launches_flash_2("flash3", mask)
    expected = 192, 128, packed, True, window - 1, 0
    assert calls == [("forward", *expected), ("backward", *expected)]
    assert launches_flash_2("flash", mask)
    assert len(calls) == 2
