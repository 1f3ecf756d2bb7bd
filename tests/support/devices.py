"""Holds a fast op to its fp32 reference, on a CPU and, where there is one, on a GPU in bf16."""

import pytest
import torch

from tests.support.jobs import relative_gap

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
DEVICES = ["cpu", CUDA]


def normal(device, *shapes):
    """Seeded leaves in the dtype that `device` computes in. A shape of None gives None."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return [
        None
        if s is None
        else torch.randn(s, generator=generator).to(device, dtype).requires_grad_()
        for s in shapes
    ]


def assert_matches(fast, reference, inputs):
    """Compare the output and the gradient of each input that needs one. Return `fast`'s."""
    exact = [t if t is None else t.detach().float().requires_grad_(t.requires_grad) for t in inputs]
    results = []
    for function, tensors in ((fast, inputs), (reference, exact)):
        out = function(*tensors)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        leaves = [t for t in tensors if t is not None and t.requires_grad]
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 3e-2
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert actual.shape == expected.shape
        assert relative_gap(actual.float(), expected) < tolerance, index
    return results[0]
