import pytest
import torch

from tests.support.devices import DEVICES, assert_matches, normal
from tests.support.operators import Trace
from titanlite.ops.backends import Kernels
from titanlite.ops.loss import IGNORE, linear_loss, reference_loss
from titanlite.ops.matmul import linear_fp32

ROWS, DIM, VOCAB = 37, 16, 101
LABELS = torch.arange(ROWS) * 11 % VOCAB


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("ignored", [0, 12, ROWS])
@pytest.mark.parametrize("workspace", [1, 4 * VOCAB * 10, 2**20])
def test_loss_matches_the_reference(workspace, ignored, needs, device):
    labels = LABELS.masked_fill(torch.arange(ROWS) < ignored, IGNORE).to(device)
    tensors = normal(device, (ROWS, DIM), (VOCAB, DIM))
    assert_matches(
        lambda x, weight: linear_loss(x, weight, labels, 0.3, Kernels(workspace, "")).total,
        lambda x, weight: reference_loss(x, weight, labels, 0.3).total,
        [t.requires_grad_(need) for t, need in zip(tensors, needs, strict=True)],
    )


@pytest.mark.parametrize("z_coeff", [0, 0.1])
@pytest.mark.parametrize(("training", "matmuls"), [(True, 12), (False, 4)])
def test_full_logits_never_exist_and_no_matmul_is_wasted(training, matmuls, z_coeff):
    x, weight = normal("cpu", (ROWS, DIM), (VOCAB, DIM))
    with Trace() as trace, torch.set_grad_enabled(training):
        loss, *_ = linear_loss(x, weight, LABELS, 1.0, Kernels(4 * VOCAB * 10, ""), z_coeff)
        if training:
            loss.backward()
    assert max(s.numel() for _, shapes in trace.calls for s in shapes) == VOCAB * DIM
    assert sum(op in (torch.ops.aten.mm, torch.ops.aten.addmm_) for op, _ in trace.calls) == matmuls


@pytest.mark.parametrize("device", DEVICES)
def test_the_routers_projection_is_fp32(device):
    tensors = normal(device, (ROWS, DIM), (8, DIM))
    out, *_ = assert_matches(linear_fp32, torch.nn.functional.linear, tensors)
    torch.testing.assert_close(out, tensors[0].float() @ tensors[1].float().T)
