"""Long runs under `debug.layout_invariant`: scripts/test.sh tests/parallel/all_invariant.py"""

import pytest
import torch

from tests.support.invariant import assert_invariant, train, words
from tests.support.jobs import FAMILIES, MOE_FAMILIES

STEPS = 30
OF_ALL = [(2, ""), (3, ""), (4, ""), (4, "replicate"), (2, "pipeline")]
OF_EXPERTS = [(2, "exact"), (4, "expert"), (4, "expert4")]
CASES = [(f, *case) for f in FAMILIES for case in OF_ALL + OF_EXPERTS * (f in MOE_FAMILIES)]


@pytest.mark.parametrize(("family", "ranks", "names"), CASES)
def test_thirty_clipped_steps_end_with_the_bits_of_one_rank(family, ranks, names):
    reports, _ = assert_invariant(family, ranks, names, STEPS)
    assert all(each.grad_norm > 0.05 for each in reports)


@pytest.mark.parametrize("family", FAMILIES)
def test_without_the_mode_each_number_of_ranks_ends_with_other_weights(family):
    ends = [train(ranks, words(family, ""), STEPS)[1]["output.weight"] for ranks in (1, 2, 3, 4)]
    assert not any(torch.equal(a, b) for n, a in enumerate(ends) for b in ends[:n])


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("gpt_oss", 3, "replicate3 second never"),
        ("gpt_oss", 4, "pipeline expert op"),
        ("gpt_oss", 4, "deep pipeline4 tied"),
        ("deepseek_v3", 4, "deep pipeline interleaved overflowing"),
        ("gpt_oss", 4, "short tensor pipeline tied biases"),
        ("deepseek_v3", 4, "short context expert4 full"),
        ("llama3", 8, "short tensor4"),
        ("gpt_oss", 4, "short bf16 expert replicate"),
        ("deepseek_v3", 3, "bf16 lora"),
        ("gpt_oss", 2, "short lora last_adapted pipeline"),
        ("llama3", 2, "short dropout expert full"),
        ("llama3", 3, "fp8"),
        ("qwen3", 2, "short rowwise expert"),
        ("gpt_oss", 2, "short mx expert"),
        ("qwen3", 3, "for_loop unmasked"),
    ],
)
def test_features_and_layouts_together(family, ranks, names):
    assert_invariant(family, ranks, names, 3)
