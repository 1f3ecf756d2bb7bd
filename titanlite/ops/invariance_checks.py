"""Checks, on the real device, what `debug.layout_invariant` assumes of the kernels."""

import torch
from torch import Tensor

from titanlite.ops import exact_sums
from titanlite.ops.backends import Kernels
from titanlite.ops.checks import Checker, caught
from titanlite.ops.experts.routed import (
    ExpertWeights,
    in_one_block,
    routed_experts,
    with_spare_rows,
)
from titanlite.ops.quant.formats import HIGH, Precision

ROWS, EXPERTS = 600, 4


def sums_problem(device: torch.device, dtype: torch.dtype, backend: str) -> str | None:
    """Compare an update backend's exact sums with Python's integers."""

    def check() -> str | None:
        random = torch.Generator().manual_seed(0)
        count = exact_sums.BLOCK + 37
        sizes = 2.0 ** torch.randint(-56, 7, (3, count), generator=random)
        terms = (torch.randn(3, count, generator=random) * sizes).to(dtype)
        wanted = [sum(round(x / exact_sums.UNIT) for x in column) for column in terms.T.tolist()]
        total = torch.zeros(count, dtype=torch.int64, device=device)
        faults, gradient = torch.zeros(2, device=device), torch.empty(count, device=device)
        exact_sums.add_terms(total, terms.to(device), 2.0**10, faults, backend)
        digits = exact_sums.read_total(total, gradient, backend).cpu().numpy()
        if total.tolist() != wanted or faults.any():
            return "an exact sum is wrong"
        if not torch.equal(gradient.cpu(), torch.tensor(wanted).float() * exact_sums.UNIT):
            return "an exact sum is read wrongly"
        square = sum(each**2 for each in wanted) * exact_sums.UNIT**2
        if exact_sums.from_digits(digits, exact_sums.SQUARE_PLACES) != square:
            return "an exact norm is wrong"
        for fault, value in (
            (exact_sums.TOO_LARGE, -(2.0**10)),
            (exact_sums.NOT_FINITE, torch.nan),
        ):
            terms[1, -1] = value
            exact_sums.add_terms(total, terms.to(device), 2.0**10, faults.zero_(), backend)
            if faults.nonzero().tolist() != [[fault]]:
                return f"a term of {value} is not noticed"
        return None

    return caught(check)


def experts_problem(checker: Checker, kernels: Kernels, precision: Precision = HIGH) -> str | None:
    """An expert must give the same bits in a call of its own as in one with other experts."""
    dim, hidden = checker.sizes.dim, checker.sizes.hidden
    ids = (checker.uniform(ROWS, 1) ** 2 * EXPERTS).long()  # The last has a fourth of the first's.
    x, scores, grad = checker.normal(ROWS, dim), checker.uniform(ROWS, 1), checker.normal(ROWS, dim)
    weights = [
        checker.normal(EXPERTS, 2 * hidden, dim, std=dim**-0.5),
        checker.normal(EXPERTS, dim, hidden, std=hidden**-0.5),
        *([checker.normal(EXPERTS, 2 * hidden)] if checker.sizes.biases else []),
    ]

    def run(first: int) -> list[Tensor]:
        """Run the experts from `first` on. Return all results that belong to the last."""
        rows = (ids[:, 0] >= first).nonzero()[:, 0]
        capacity = with_spare_rows(len(rows))
        taken = torch.cat([rows, rows.new_zeros(capacity - len(rows))])
        local = ids[taken] - first
        local[len(rows) :] = EXPERTS - first
        inputs = [x[taken], scores[taken], *(each[first:].clone() for each in weights)]
        its_x, its_scores, *its_weights = (each.requires_grad_() for each in inputs)
        out = routed_experts(
            its_x, local, its_scores, ExpertWeights(*its_weights), kernels=in_one_block(kernels),
            limit=checker.sizes.limit, capacity=capacity, precision=precision,
        )  # fmt: skip
        grad_x, grad_scores, *of_weights = torch.autograd.grad(out, inputs, grad[taken])
        is_last = local[:, 0] == EXPERTS - 1 - first
        return [each[is_last] for each in (out, grad_x, grad_scores)] + [w[-1] for w in of_weights]

    def check() -> str | None:
        if all(map(torch.equal, run(0), run(EXPERTS - 1))):
            return None
        return "an expert's bits depend on the other experts of its rank"

    return caught(check)
