"""Muon's Newton-Schulz iteration, which brings a matrix's singular values near 1."""

import torch
from torch import Tensor

A, B, C = 3.4445, -4.7750, 2.0315
ITERATIONS = 5
LEAST_NORM = 1e-7


def orthogonalize(x: Tensor) -> Tensor:
    """Take [batch, rows, columns], which is overwritten, and return the same shape and dtype."""
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x.div_(norms.clamp_(min=LEAST_NORM))
    is_tall = x.shape[1] > x.shape[2]  # The Gram matrix is taken over the shorter side.
    for _ in range(ITERATIONS):
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        left, right = (x, polynomial) if is_tall else (polynomial, x)
        x = torch.baddbmm(x, left, right, beta=A)
    return x


def orthogonalize_each(x: Tensor) -> Tensor:
    """A kernel's rounding may depend on the batch's size, and on where in memory a matrix starts."""
    return torch.cat([orthogonalize(matrix.clone()) for matrix in x.split(1)])
