"""Inputs for the tests of 8-bit formats."""

import torch

from tests.support.devices import normal
from tests.support.jobs import relative_gap
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.adapted import Adapters
from titanlite.ops.experts.routed import ExpertWeights, routed_experts
from titanlite.ops.quant.formats import Precision

COUNTS = [0, 1, 31, 32, 33, 130, 0]
EXPERTS, DIM, HIDDEN, TOKENS = len(COUNTS), 160, 32, 140


def bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def hard_values(dtype):
    x = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))
    x[0], x[1, 32:64], x[2] = 0, 0, -0.0
    x[3:11] *= torch.tensor([1e-44, 1e-39, 2e-36, 1e-30, 1e-13, 1e-3, 1e20, 5e37])[:, None]
    x[11:21, ::32] = torch.tensor([446, 447.99, 448, 448.001, 450, -464, 480, 512, 224, 896])[
        :, None
    ]
    x[21] = 448 * 2.0 ** -(torch.arange(96) / 4)  # Down through E4M3's subnormals.
    return x.to(dtype)


def routing():
    """Groups of COUNTS rows. The other pairs, and both of the last token's, live elsewhere."""
    ids = torch.full((TOKENS, 2), EXPERTS)
    ids[:97, 0] = torch.arange(5).repeat_interleave(torch.tensor(COUNTS[:5]))
    ids[9:139, 1] = 5
    return ids


def differentiate(function, tensors, grad):
    out = function(*tensors)
    leaves = [t for t in tensors if t is not None and t.requires_grad]
    return [out, *(torch.autograd.grad(out, leaves, grad.detach()) if leaves else ())]


def experts_case():
    weights = [(EXPERTS, 2 * HIDDEN, DIM), (EXPERTS, DIM, HIDDEN)]
    shapes = (TOKENS, DIM), (TOKENS, 2), *weights, *(s[:2] for s in weights), (TOKENS, DIM)
    tensors = normal("cpu", *shapes)
    tensors[2].data /= 12
    for by_token in (tensors[0], tensors[-1]):
        by_token.data[-1] *= 1000  # It has no expert here, so it must reach no scale.
    return tensors


def experts(recipe, emulate=True, workspace=2**22, ids=None, backend="grouped_mm"):
    ids = routing() if ids is None else ids
    options = {"kernels": Kernels(workspace, "", backend), "limit": 1.5, "capacity": 230}
    return lambda x, scores, *rest: routed_experts(
        x, ids, scores, ExpertWeights(*rest[:4]), precision=Precision(recipe, emulate), **options,
        adapters=Adapters(*rest[4:]) if rest[4:] else None,
    )  # fmt: skip


def assert_all_close(found, expected, tolerance=1e-5):
    for index, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        assert relative_gap(actual, wanted) < tolerance, index


def adapters(rank=8):
    shapes = (rank, DIM), (2 * HIDDEN, rank), (rank, HIDDEN), (DIM, rank)
    return [
        (t / 8).detach().requires_grad_() for t in normal("cpu", *((EXPERTS, *s) for s in shapes))
    ]
