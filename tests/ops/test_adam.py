import pytest
import torch

from tests.support.devices import DEVICES
from tests.support.interpreter import on_device
from titanlite.ops.adam import AdamStep, Moments, Trained, adam_update


def _three_updates(device, implementation, backend, decoupled):
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(4, 2051, generator=generator).bfloat16()
    gradients[0][:5] = 0
    expected = start.double()
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    reference = kind([expected], 0.1, (0.8, 0.95), eps=1e-3, weight_decay=0.2)
    weight = start.to(device, torch.float32)
    moments = Moments(torch.zeros_like(weight), torch.zeros_like(weight))
    for earlier, (gradient, scale) in enumerate(zip(gradients, (0.3, 1.0, 0.0), strict=True)):
        expected.grad = gradient.double() * scale
        reference.step()
        given = gradient.to(device, torch.bfloat16 if backend == "triton" else torch.float32)
        step = AdamStep(0.1, 0.8, 0.95, 1e-3, 0.2, decoupled, earlier, scale)
        adam_update([Trained(weight, given, moments)], step, implementation, backend)
    wanted = expected, *(reference.state[expected][key] for key in ("exp_avg", "exp_avg_sq"))
    for found, value in zip((weight, *moments), wanted, strict=True):
        torch.testing.assert_close(found.cpu().double(), value, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("decoupled", [True, False], ids=["AdamW", "Adam"])
@pytest.mark.parametrize(
    ("implementation", "backend"), [("fused", "triton"), ("fused", "torch"), ("foreach", "torch")]
)
def test_a_clipped_update_equals_pytorchs_in_fp64(implementation, backend, decoupled, device):
    if backend == "triton":
        pytest.importorskip("triton")
    on_device(device, _three_updates, implementation, backend, decoupled)
