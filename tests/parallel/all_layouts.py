"""The whole matrix, of which test_layouts.py keeps a part. scripts/all_layouts.sh runs it."""

import pytest

from tests.support.jobs import FAMILIES
from tests.support.layouts import assert_exact_and_repeatable, assert_like_one_process, every_layout

CASES = [case for family in FAMILIES for case in every_layout(family)]


@pytest.mark.parametrize(("family", "ranks", "names"), CASES)
def test_ten_steps_equal_one_process_and_repeat_bit_for_bit(family, ranks, names):
    assert_exact_and_repeatable(family, ranks, names)


def test_so_do_three_kinds_at_once():
    assert_exact_and_repeatable("gpt_oss", 8, "tensor context pipeline")


def test_a_compiled_block_recomputes_its_collectives():
    assert_like_one_process("gpt_oss", 4, "tensor context compile op", 2)
