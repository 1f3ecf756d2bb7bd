"""CUDA's grouped matmul leaves some results unwritten, and has rules that only a card enforces."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.jobs import relative_gap
from tests.support.models import random_model, random_tokens
from tests.support.operators import StrictGroupedMm, Violation
from titanlite.ops.experts import grouped


def gradients(case):
    model, tokens = random_model(case), random_tokens(1, 3)  # So few that most experts are idle.
    model(tokens, tokens).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss"])
def test_cudas_unwritten_results_change_no_gradient(case):
    with StrictGroupedMm() as strict:
        actual = gradients(case)
    assert strict.checked and relative_gap(actual, gradients(case)) < 1e-6


def test_an_empty_group_would_give_a_nan_gradient(monkeypatch):
    sort = grouped.sort_pairs
    monkeypatch.setattr(grouped, "sort_pairs", lambda *args: sort(*args[:4], training=False))
    with StrictGroupedMm():
        assert gradients("gpt_oss").isnan().any()


FAULTS = {
    "stride 1": lambda rows, ends: (rows.T.contiguous(), ends),
    "not aligned": lambda rows, ends: (rows[:, 4:12].T, ends),
    "strides": lambda rows, ends: (rows[0, 0].expand_as(rows.T), ends),
    "int32": lambda rows, ends: (rows.T, ends.long()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_broken_rule_is_caught(fault):
    rows = torch.ones(16, 16)
    left, ends = FAULTS[fault](rows, torch.tensor([8, 16], dtype=torch.int32))
    with pytest.raises(Violation, match=fault), StrictGroupedMm():
        F.grouped_mm(left, rows, offs=ends)
