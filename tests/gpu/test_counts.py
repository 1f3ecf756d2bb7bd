"""The dry GPU's counts, against values worked out on paper."""

import pytest
import torch

pytestmark = pytest.mark.dry_gpu


def test_a_matmul_a_sum_and_a_read_are_counted_as_on_paper():
    from tests.dry_gpu.counts import step_cost

    square = torch.empty(2**14, 2**14, device="cuda")  # 1 GiB.
    cost = step_cost(lambda: (square @ square + square)[0, 0].item())
    assert cost["matmul_tflop"] == round(2 * 2**42 / 1e12, 2)
    assert (cost["moved_gib"], cost["launches"], cost["waits"]) == (3, 2, 1)


def test_a_triton_kernel_is_charged_its_tensors():
    from tests.dry_gpu.counts import step_cost
    from titanlite.ops.triton.loss import cross_entropy

    logits, labels = torch.empty(2**14, 2**14, device="cuda"), torch.ones(2**14, device="cuda")
    cost = step_cost(lambda: cross_entropy(logits, labels.long(), torch.bfloat16, True))
    assert cost["moved_by"]["triton:cross_entropy_kernel"] == 1.5
