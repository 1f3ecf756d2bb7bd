"""The later families, and Gated DeltaNet in any family, on every kind of layout."""

import functools

import pytest

from tests.support import invariant
from tests.support.jobs import LATER_FAMILIES
from tests.support.layouts import assert_like_one_process
from tests.support.runs import command, job

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        *(slow(family, 4, "expert4 muon") for family in LATER_FAMILIES),
        ("qwen3_5", 2, "tensor op"),
        ("qwen3_5", 2, "context expert full"),
        ("olmoe", 2, "tensor biases"),
        slow("olmoe", 4, "tensor context compile"),
        slow("glm4_moe", 4, "tensor context"),
        slow("qwen3_next", 4, "tensor context long unmasked"),
        slow("qwen3_next", 4, "pipeline expert losses experts"),
        slow("qwen3_5", 4, "tensor context lora"),
        slow("qwen3_5", 4, "context4 only_linear"),
        slow("qwen3_5", 2, "context compile op"),
        slow("llama3", 2, "hybrid pipeline clipped"),
        slow("deepseek_v3", 2, "hybrid tensor clipped"),
    ],
)
def test_a_layout_trains_as_one_process_does(family, ranks, names):
    assert_like_one_process(family, ranks, names, 3)


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        *(slow(family, 4, "short muon expert4") for family in LATER_FAMILIES),
        slow("qwen3_5", 3, "muon"),
        slow("qwen3_next", 4, "short context expert"),
        slow("olmoe", 4, "short tensor expert"),
    ],
)
def test_layout_invariance_holds(family, ranks, names):
    invariant.assert_invariant(family, ranks, names, 2)


@pytest.mark.parametrize("kind", ["tensor", "context"])
def test_a_degree_that_does_not_divide_its_heads_is_refused(kind, tmp_path):
    heads = "--model.args.linear_key_heads=3", "--model.args.linear_value_heads=6"
    words = job(
        tmp_path / "run", *heads, f"--parallelism.{kind}_parallel_degree=2", family="qwen3_5"
    )
    said = command("plan", *words, "--gpus=2")
    assert said.status == 2 and "3 key heads of Gated DeltaNet" in said.err
