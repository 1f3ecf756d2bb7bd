"""Checks, on the real device, what `debug.layout_invariant` assumes of the kernels.

As in `checks.py`, the device finds the differences, and the host reads only those.
"""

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

LIMIT = exact_sums.term_limit(3)
PLACES = [int(place / exact_sums.UNIT**2) for place in exact_sums.SQUARE_PLACES]
LOADS = (301, 149, 76, 75)
"""Each expert's rows. grouped_mm takes other tiles at a mean of over 128, padding included, so the
last expert gets one kind in company and the other alone. In company it starts within a tile."""
ROWS, EXPERTS = sum(LOADS), len(LOADS)


def sums_problem(device: torch.device, dtype: torch.dtype, backend: str) -> str | None:
    """Compare an update backend's exact sums with Python's integers."""

    def case(count: int) -> str | None:
        random = torch.Generator().manual_seed(0)
        sizes = 2.0 ** torch.randint(-56, 7, (3, count), generator=random)
        terms = (torch.randn(3, count, generator=random) * sizes).to(dtype)
        units = [sum(round(x / exact_sums.UNIT) for x in column) for column in terms.T.tolist()]
        wanted, terms = torch.tensor(units), terms.to(device)
        total = torch.zeros(count, dtype=torch.int64, device=device)
        faults, gradient = torch.zeros(2, device=device), torch.empty(count, device=device)
        for some in terms.split(2):
            exact_sums.add_terms(total, some, LIMIT, faults, backend)
        digits = exact_sums.read_total(total, gradient, backend)
        if _differ(total, wanted) or faults.any():
            return "an exact sum is wrong"
        if _differ(gradient, wanted.float() * exact_sums.UNIT):
            return "an exact sum is read wrongly"
        gap = digits - _square_digits(sum(each**2 for each in units)).to(device)
        if sum(digit * place for digit, place in zip(gap.tolist(), PLACES, strict=True)):
            return "an exact norm is wrong"
        for fault, value in (
            (exact_sums.TOO_LARGE, -LIMIT),
            (exact_sums.NOT_FINITE, torch.nan),
            (exact_sums.NOT_FINITE, torch.inf),
        ):
            terms[1, -1] = value
            exact_sums.add_terms(total, terms, LIMIT, faults.zero_(), backend)
            if _differ(faults, torch.eye(2)[fault]):
                return f"a term of {value} is not noticed"
        return None

    # Triton builds another binary for a multiple of 16.
    return caught(lambda: case(exact_sums.BLOCK + 48) or case(exact_sums.BLOCK + 37))


def _differ(found: Tensor, wanted: Tensor) -> bool:
    return bool((found != wanted.to(found.device)).any())


def _square_digits(square: int) -> Tensor:
    """Return one of the many ways to write `square` in `PLACES`."""
    digits = {}
    for place in sorted(PLACES, reverse=True):
        digits[place], square = divmod(square, place)
    return torch.tensor([digits[place] for place in PLACES])


def experts_problem(checker: Checker, kernels: Kernels, precision: Precision = HIGH) -> str | None:
    """An expert must give the same bits in a call of its own as in one with other experts."""
    dim, hidden = checker.sizes.dim, checker.sizes.hidden
    in_order = torch.arange(EXPERTS).repeat_interleave(torch.tensor(LOADS))
    ids = in_order[torch.randperm(ROWS, generator=torch.Generator().manual_seed(0)), None]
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
            its_x, local.to(x.device), its_scores, ExpertWeights(*its_weights),
            kernels=in_one_block(kernels), limit=checker.sizes.limit, capacity=capacity,
            precision=precision,
        )  # fmt: skip
        grad_x, grad_scores, *of_weights = torch.autograd.grad(out, inputs, grad[taken])
        last = (local[:, 0] == EXPERTS - 1 - first).nonzero()[:, 0]
        return [each[last] for each in (out, grad_x, grad_scores)] + [w[-1] for w in of_weights]

    def check() -> str | None:
        if any(map(_differ, run(0), run(EXPERTS - 1))):
            return "an expert's bits depend on the other experts of its rank"
        return None

    return caught(check)
