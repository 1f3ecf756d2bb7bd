"""The recipe's losses and updates on every kind of layout."""

import functools

import numpy as np
import pytest

from tests.support import invariant
from tests.support.layouts import alone, assert_like_one_process

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("deepseek_v3", 2, "losses muon clipped expert op"),
        ("gpt_oss", 2, "losses muon clipped pipeline"),
        slow("deepseek_v3", 4, "losses muon clipped tensor context"),
        slow("llama3", 2, "losses clipped tied tensor full"),
        slow("qwen3", 4, "losses muon frozen replicate expert rounds"),
        slow("llama3", 4, "losses muon clipped deep pipeline interleaved"),
        slow("gpt_oss", 4, "losses frozen pipeline tensor"),
        slow("gpt_oss", 2, "losses only_mtp rounds"),
        slow("qwen3", 2, "losses only_mtp pipeline"),
        slow("deepseek_v3", 2, "losses unweighted pipeline"),
        slow("deepseek_v3", 2, "losses clipped frozen compile"),
    ],
)
def test_a_layout_trains_as_one_process_does(family, ranks, names):
    actual = assert_like_one_process(family, ranks, names, 3)
    for ours, theirs in zip(actual.reports, alone(family, names, 3).reports, strict=True):
        assert ours.loss_tokens == theirs.loss_tokens < 4 * 16
        if "clipped" in names:
            np.testing.assert_allclose(ours.attention_peaks, theirs.attention_peaks, rtol=1e-4)
            assert ours.attention_peaks.max() > 1.5


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("gpt_oss", 2, "short losses muon narrow clipped three_experts"),
        slow("deepseek_v3", 3, "losses muon narrow clipped"),
        slow("qwen3", 4, "short losses muon narrow replicate expert"),
        slow("llama3", 2, "short losses muon clipped tied pipeline"),
        slow("deepseek_v3", 4, "short losses narrow frozen pipeline expert"),
        slow("gpt_oss", 4, "short losses muon narrow clipped tensor"),
    ],
)
def test_layout_invariance_holds(family, ranks, names):
    invariant.assert_invariant(family, ranks, names, 3)
