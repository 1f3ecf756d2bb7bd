"""Compiles the kernels for each card at the real flavors' shapes. This needs no GPU.

Every kernel meets every card and, in turn, every shape. `--every-build` runs the whole product.
"""

import itertools
import re

import pytest
import torch

pytest.importorskip("triton")

from tests.support.binaries import (
    ATTENTION,
    ROW_KERNELS,
    SCORE_KERNELS,
    build,
    exact_sum_launches,
    launches,
    quantizing_launches,
)
from titanlite.models import FAMILIES
from titanlite.ops.attention.causal import has_widths
from titanlite.ops.triton.launch import table

# Per thread block, from the CUDA programming guide.
SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227}
TENSOR_CORES = {"sm_80": "mma.sync", "sm_89": "mma.sync", "sm_90": "wgmma.mma_async"}
TENSOR_CORES["sm_100"] = "tcgen05.mma"
MATMULS = ["up", "down", "input_gradient", "back", "w2_gradient", "w13_gradient"]
SUMS = ["combine", "bias_gradient", "loss", "validation_loss"]
REAL = {
    f"{family.name}-{name}": shape
    for family in FAMILIES.values()
    for name, shape in family.flavors.items()
    if not name.startswith(("tiny", "debugmodel"))
}
MOE = [name for name, shape in REAL.items() if shape.moe_layers]
VOCABULARIES = list({shape.vocab_size: name for name, shape in REAL.items()}.values())
WIDTHS = {(shape.qk_width, shape.v_width): name for name, shape in REAL.items()}
HEADS = [name for widths, name in WIDTHS.items() if has_widths("triton", *widths)]


def pytest_generate_tests(metafunc):
    if "flavor" not in metafunc.fixturenames:
        return
    cases, loss_turns = [], itertools.count()
    for kernel in ATTENTION + MATMULS + SUMS + ROW_KERNELS + SCORE_KERNELS + ["choose", "spread"]:
        flavors = VOCABULARIES if "loss" in kernel else HEADS if kernel in ATTENTION else MOE
        for arch in SHARED_KIB:
            chosen = [flavors[len(cases) % len(flavors)]]
            if "loss" in kernel:  # There are more vocabularies than these two kernels have turns.
                chosen = flavors[next(loss_turns) :: 2 * len(SHARED_KIB)]
            if metafunc.config.getoption("every_build"):
                chosen = flavors
            cases += [(kernel, arch, flavor) for flavor in chosen]
    assert {flavor for kernel, _, flavor in cases if kernel in MATMULS} == set(MOE)
    assert {flavor for kernel, _, flavor in cases if "loss" in kernel} == set(VOCABULARIES)
    metafunc.parametrize(("kernel", "arch", "flavor"), cases)


def assert_fits(binary, arch):
    assert binary.spilled == 0
    assert binary.shared <= SHARED_KIB[arch] * 1024
    assert binary.tensor_memory <= 512
    assert not re.search(r"\b(atom|red)\.", binary.ptx)


@pytest.mark.slow
def test_the_kernel_builds_and_fits_the_card(kernel, arch, flavor):
    binary = build(launches(REAL[flavor], arch)[kernel], arch)
    assert_fits(binary, arch)
    if kernel in MATMULS + ATTENTION:
        assert TENSOR_CORES[arch] in binary.ptx
        # Operands arrive 16 bytes at a time and ahead of their use, and results leave as widely.
        assert "cp.async.cg" in binary.ptx
        assert "st.global.v4" in binary.ptx
        sinks = kernel == "attention" and REAL[flavor].sinks
        assert len(re.findall(r"(ld|st)\.global\.b16", binary.ptx)) == sinks
    elif kernel not in (*SCORE_KERNELS, "spread"):  # Those look up single numbers.
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", binary.ptx)
    if kernel in ("combine", *ROW_KERNELS) and kernel not in ("count", "place"):
        # Only the values of one per row, such as indices and scores, may move more narrowly.
        assert "st.global.v4" in binary.ptx
        assert not re.search(r"(ld|st)\.global(\.v2|\.v4)?\.b16|st\.global\.b8", binary.ptx)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "recipe", "name"),
    [
        ("sm_89", "rowwise", "gpt_oss-20b"),
        ("sm_90", "rowwise", "deepseek_v3-16B"),
        ("sm_90", "tensorwise", "gpt_oss-20b"),
        ("sm_100", "mxfp8", "gpt_oss-20b"),
    ],
)
def test_the_quantising_kernels_build_for_the_cards_that_have_8_bits(arch, recipe, name, request):
    for each in MOE if request.config.getoption("every_build") else [name]:
        calls = quantizing_launches(REAL[each], arch, recipe)
        assert len({kernel for kernel, _, _ in calls}) == (3 if recipe == "mxfp8" else 4)
        for call in calls:
            binary = build(call, arch)
            assert_fits(binary, arch)
            assert "ld.global.v4" in binary.ptx
            stores = [each for each in call[1] if isinstance(each, tuple)]
            if any(t is not None for each in stores for t in (each.high, each.rows, each.columns)):
                assert "st.global.v4" in binary.ptx
            assert "ld.global.b16" not in binary.ptx
            # Only MXFP8's scales are single bytes.
            assert recipe == "mxfp8" or "st.global.b8" not in binary.ptx


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_exact_sums_build_and_move_16_bytes_at_a_time(dtype, arch):
    add, read = (build(call, arch) for call in exact_sum_launches(arch, dtype))
    # Only the two faults and a block's ten digits are stored one by one.
    for binary, singles in ((add, ["st.global.b32"] * 2), (read, ["st.global.b64"] * 10)):
        assert_fits(binary, arch)
        moves = re.findall(r"\b(?:ld|st)\.global\S*", binary.ptx)
        assert [each for each in moves if not each.endswith(("v4.b32", "v2.b64"))] == singles


@pytest.mark.parametrize("kernel", ["up", "down", "back", "w2_gradient"])
def test_fp32_builds_without_rounding_to_tf32(kernel):
    binary = build(launches(REAL["gpt_oss-20b"], "sm_89", torch.float32)[kernel], "sm_89")
    assert binary.shared <= SHARED_KIB["sm_89"] * 1024
    assert "tf32" not in binary.ptx


def test_the_table_has_a_default_for_every_card_and_kernel():
    assert table().keys() == SHARED_KIB.keys()
    for kernels in table().values():
        assert all("default" in kernels[name] for name in ("up", "down", "back", "weight"))
        for name in ("forward", "queries", "keys"):
            assert list(kernels[f"attention_{name}"]) == ["64", "128", "192"]
