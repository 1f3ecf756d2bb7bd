"""Exact sums against Python's integers and fractions, and the checks that start-up makes."""

import dataclasses
import math
import random
from fractions import Fraction
from unittest import mock

import pytest
import torch

from tests.support.devices import DEVICES
from tests.support.interpreter import on_device
from titanlite.ops import exact_sums, invariance_checks
from titanlite.ops.adam import AdamStep, Moments, Trained, adam_update, in_whole_vectors
from titanlite.ops.backends import Kernels
from titanlite.ops.checks import Checker, Sizes
from titanlite.ops.exact_sums import (
    BLOCK,
    NOT_FINITE,
    SQUARE_PLACES,
    TOO_LARGE,
    add_terms,
    from_digits,
    read_total,
    term_limit,
    to_digits,
)
from titanlite.ops.invariance_checks import experts_problem, sums_problem
from titanlite.ops.quant.formats import Precision, native_recipes

UNITS_IN_ONE = 2**50
on_devices = pytest.mark.parametrize("device", DEVICES)
on_backends = pytest.mark.parametrize("backend", ["torch", "triton"])
in_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def run(device, function, backend, *args):
    """Return `function(device, backend, *args)`, under the interpreter only if it needs that."""
    if "triton" not in backend:
        return function(device, backend, *args)
    pytest.importorskip("triton")
    return on_device(device, function, backend, *args)


def _add(device, backend, terms, limit, start=0, earlier_faults=(0.0, 0.0)):
    """The sums and the faults each lie between neighbours, which must stay as they are."""
    totals = torch.full((3, terms.shape[1]), start, device=device)
    faults = torch.tensor([(0.0, 0.0), earlier_faults, (0.0, 0.0)], device=device)
    add_terms(totals[1], terms.to(device), limit, faults[1], backend)
    assert (totals[::2] == start).all() and not faults[::2].any()
    return totals[1].tolist(), faults[1].nonzero().flatten().tolist()


def _read(device, backend, units, dtype=torch.float32):
    gradients = torch.ones(3, len(units), dtype=dtype, device=device)
    digits = read_total(torch.tensor(units, device=device), gradients[1], backend)
    assert (gradients[::2] == 1).all()
    return gradients[1].tolist(), digits.cpu()


def in_units(terms):
    return [sum(round(Fraction(x) * UNITS_IN_ONE) for x in column) for column in terms.T.tolist()]


def to_bits(number, bits):
    """Round a whole number to this many leading bits, with ties to even."""
    step = 2 ** max(0, abs(number).bit_length() - bits)
    return round(Fraction(number, step)) * step


def exact_value(digits, places):
    return sum(Fraction(d) * Fraction(p) for d, p in zip(digits.tolist(), places, strict=True))


@on_devices
@on_backends
@in_dtypes
@pytest.mark.parametrize("shape", [(1, 1), (3, 2061), (5, 1040)], ids=str)
def test_terms_of_every_size_add_up_as_pythons_integers(shape, dtype, backend, device):
    generator = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.randint(-60, 6, shape, generator=generator)
    terms = (torch.randn(shape, generator=generator) * sizes).to(dtype)
    start = -(2**55) - 1
    found = run(device, _add, backend, terms, term_limit(len(terms)), start)
    assert found == ([start + each for each in in_units(terms)], [])


@on_devices
@on_backends
@in_dtypes
def test_a_term_between_two_units_goes_to_the_even_one(dtype, backend, device):
    rounded = {0.5: 0, 1.5: 2, 2.5: 2, 0.75: 1, 126.5: 126, 127.5: 128, 2.0**-80: 0}
    if dtype == torch.float32:  # Around 2**23, from where an fp32 has no fraction.
        rounded |= {0.5 + 2**-24: 1, 2**23 - 1.5: 2**23 - 2, 2**23 - 0.5: 2**23}
        rounded |= {whole: whole for whole in (2**23 - 1, 2**23, 2**23 + 1, 2**24 - 1)}
    rounded |= {-units: -whole for units, whole in rounded.items()}
    terms = torch.tensor([[units / UNITS_IN_ONE for units in rounded]], dtype=dtype)
    assert run(device, _add, backend, terms, 1.0) == (list(rounded.values()), [])


@on_devices
@on_backends
@in_dtypes
def test_terms_just_below_their_limit_add_up_without_overflow(dtype, backend, device):
    assert [term_limit(terms) for terms in (1, 2, 3, 4, 5)] == [4096, 2048, 1024, 1024, 512]
    largest = 1024 * (1 - torch.finfo(dtype).eps / 2)
    terms = torch.tensor(
        [[largest, -largest]] * 8, dtype=dtype
    )  # Four of each use of a tied weight.
    total = int(8 * largest * UNITS_IN_ONE)
    assert run(device, _add, backend, terms, term_limit(4)) == ([total, -total], [])


@on_devices
@on_backends
@in_dtypes
def test_a_term_at_the_limit_or_not_finite_counts_as_zero_and_is_named(dtype, backend, device):
    for values, faults in (
        ([4.0], [TOO_LARGE]),
        ([-4.0], [TOO_LARGE]),
        ([torch.finfo(dtype).max], [TOO_LARGE]),
        ([math.nan], [NOT_FINITE]),
        ([math.inf], [NOT_FINITE]),
        ([-math.inf], [NOT_FINITE]),
        ([math.nan, 5.0], [NOT_FINITE, TOO_LARGE]),
    ):
        terms, bad = torch.ones(3, 1030, dtype=dtype), len(values)
        terms[1, -bad:] = torch.tensor(values)
        sums = [3 * UNITS_IN_ONE] * (1030 - bad) + [2 * UNITS_IN_ONE] * bad
        assert run(device, _add, backend, terms, 4.0) == (sums, faults), values
    _, kept = run(device, _add, backend, torch.ones(1, 5, dtype=dtype), 4.0, 0, (1.0, 1.0))
    assert kept == [NOT_FINITE, TOO_LARGE]


@on_devices
@on_backends
@in_dtypes
@pytest.mark.parametrize("count", [1, BLOCK + 37])
def test_a_sum_is_read_to_the_nearest_and_squared_exactly(count, dtype, backend, device):
    if (device, backend, dtype) == ("cpu", "triton", torch.bfloat16):
        pytest.skip("the interpreter rounds to bf16 by cutting")
    draw = random.Random(0)
    ties = [2**24 + 1, 2**24 + 3, 2**60 + 2**36, 2**60 + 2**36 + 1, 257, 259, 2**40 + 2**32 + 1]
    edges = [2**63 - 1, 0, *ties]
    units = [-each for each in edges] + edges
    units += [draw.choice((-1, 1)) * draw.getrandbits(draw.randrange(64)) for _ in range(count)]
    units = units[:count]
    gradient, digits = run(device, _read, backend, units, dtype)
    bits = 24 if dtype == torch.float32 else 8
    assert gradient == [to_bits(to_bits(each, 24), bits) / UNITS_IN_ONE for each in units]
    assert exact_value(digits, SQUARE_PLACES) * UNITS_IN_ONE**2 == sum(each**2 for each in units)


@on_devices
@on_backends
def test_a_block_of_the_largest_sums_has_digits_that_leave_room(backend, device):
    _, digits = run(device, _read, backend, [2**63 - 1] * BLOCK)
    assert exact_value(digits, SQUARE_PLACES) * UNITS_IN_ONE**2 == BLOCK * (2**63 - 1) ** 2
    assert digits.min() >= 0 and digits.max() * 2**24 <= 2**53


def test_pytorchs_path_gives_the_same_in_chunks(monkeypatch):
    terms = torch.randn(3, 2 * BLOCK + 5, generator=torch.Generator().manual_seed(0))
    terms[0, 0], terms[2, -1] = math.nan, 100
    units, faults = _add("cpu", "torch", terms, 8.0)
    gradient, digits = _read("cpu", "torch", units)
    monkeypatch.setattr(exact_sums, "CHUNK", BLOCK)
    assert _add("cpu", "torch", terms, 8.0) == (units, faults)
    in_chunks, its_digits = _read("cpu", "torch", units)
    assert (in_chunks, its_digits.tolist()) == (gradient, digits.tolist())


@on_devices
@on_backends
@pytest.mark.parametrize("size", [1e-7, 1e-8, 1e-9])
def test_the_norm_of_tiny_gradients_is_right_and_the_same_in_any_shards(size, backend, device):
    terms = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) * size / 2
    units, _ = run(device, _add, backend, terms, term_limit(4))

    def norm(*shards):
        digits = sum(run(device, _read, backend, shard)[1].double() for shard in shards)
        return math.sqrt(from_digits(digits.numpy(), SQUARE_PLACES))

    assert norm(units) == pytest.approx(terms.double().sum(0).norm().item(), rel=1e-7, abs=0)
    assert norm(units[:1667], units[1667:]) == norm(units)


@on_devices
def test_digits_add_up_as_fractions_in_any_order(device):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-(2**31), 2**31, (400,), generator=generator).int().view(torch.float32)
    edges = torch.tensor([0.0, 2.0**-149, -(2.0**-126), torch.finfo(torch.float32).max])
    values = torch.cat([values[values.isfinite()], edges])
    assert from_digits(to_digits(values.to(device)).cpu().numpy()).tolist() == values.tolist()
    # The large values cancel, so a sum that rounded on the way would lose the small ones.
    values = torch.cat([values, -values[values.abs() > 1e-30]])
    wanted = sum(map(Fraction, values.tolist()))
    assert math.fsum(values.tolist()) == float(wanted) != values.double().cumsum(0)[-1]
    for _ in range(5):
        shuffled = values[torch.randperm(len(values), generator=generator)].to(device)
        digits = sum(part.sum(0) for part in to_digits(shuffled).chunk(7)).cpu()
        assert exact_value(digits, exact_sums.DIGIT_PLACES) == wanted
        assert from_digits(digits.numpy()) == float(wanted)


@on_devices
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_sum_of_digits_with_a_value_that_is_not_finite_is_nan(value, device):
    digits = to_digits(torch.tensor([1.0, value], device=device)).sum(0)
    assert math.isnan(from_digits(digits.cpu().numpy()))


@on_devices
@pytest.mark.parametrize("implementation", ["fused", "foreach", "for-loop"])
def test_adam_gives_an_element_the_same_bits_wherever_its_shard_ends(implementation, device):
    start = torch.rand(4, 4001, generator=torch.Generator().manual_seed(0)).to(device)
    step = AdamStep(0.1, 0.9, 0.95, 1e-8, 0.1, True, 3, 0.7)

    def updated(sizes):
        shards = [[row.clone() for row in part] for part in start.split(sizes, 1)]
        with in_whole_vectors([Trained(w, g, Moments(m, v)) for w, g, m, v in shards]) as tensors:
            adam_update(tensors, step, implementation, "torch")
        return torch.cat([torch.stack([w, m, v]) for w, _, m, v in shards], 1)

    assert torch.equal(updated(4001), updated(127))


def _sums_problem(device, backend, dtype):
    return sums_problem(torch.device(device), dtype, backend)


@on_devices
@on_backends
@in_dtypes
def test_the_sums_pass_their_check(dtype, backend, device):
    assert run(device, _sums_problem, backend, dtype) is None


def _cutting(total, terms, *rest):
    add_terms(total, (terms.double() * UNITS_IN_ONE).trunc() / UNITS_IN_ONE, *rest)


def _without_the_tail(total, terms, *rest):
    add_terms(total[:BLOCK], terms[:, :BLOCK], *rest)


def _overwriting(total, *rest):
    add_terms(total.zero_(), *rest)


def _allowing_the_limit(total, terms, limit, *rest):
    add_terms(total, terms, limit * 1.01, *rest)


def _hiding_nan(total, terms, *rest):
    add_terms(total, terms.nan_to_num(0, math.inf, -math.inf), *rest)


def _hiding_infinity(total, terms, *rest):
    add_terms(total, terms.nan_to_num(math.nan, 0, 0), *rest)


def _reading_in_bf16(total, gradient, backend):
    digits = read_total(total, gradient, backend)
    gradient.copy_(gradient.bfloat16())
    return digits


def _without_the_lowest_digit(*args):
    return read_total(*args).index_fill(0, torch.tensor(0), 0)


def _not_building(*_):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(
    ("name", "broken", "problem"),
    [
        ("add_terms", _cutting, "an exact sum is wrong"),
        ("add_terms", _without_the_tail, "an exact sum is wrong"),
        ("add_terms", _overwriting, "an exact sum is wrong"),
        ("add_terms", _allowing_the_limit, "a term of -1024.0 is not noticed"),
        ("add_terms", _hiding_nan, "a term of nan is not noticed"),
        ("add_terms", _hiding_infinity, "a term of inf is not noticed"),
        ("read_total", _reading_in_bf16, "an exact sum is read wrongly"),
        ("read_total", _without_the_lowest_digit, "an exact norm is wrong"),
        ("read_total", _not_building, "ptxas failed"),
    ],
)
def test_the_check_of_the_sums_finds_a_broken_kernel(name, broken, problem, monkeypatch):
    monkeypatch.setattr(exact_sums, name, broken)
    assert problem in (_sums_problem("cpu", "torch", torch.bfloat16) or "nothing")


def _experts_problem(device, backend, recipe="", emulate=False):
    # grouped_mm has a choice of tiles only at widths over 128.
    sizes, dtype = Sizes(dim=256, hidden=256 if recipe == "mxfp8" else 160), torch.bfloat16
    if device == "cpu":
        sizes, dtype = dataclasses.replace(sizes, dim=64, hidden=32), torch.float32
    checker = Checker(sizes, torch.device(device), dtype)
    return experts_problem(checker, Kernels(2**10, "", backend), Precision(recipe, emulate))


@on_devices
@pytest.mark.parametrize("backend", ["grouped_mm", "grouped_triton", "triton"])
def test_an_expert_has_the_same_bits_alone_as_in_company(backend, device):
    assert run(device, _experts_problem, backend) is None


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_an_expert_in_8_bits_has_the_same_bits_alone_as_in_company(recipe):
    if recipe not in native_recipes(torch.device("cuda"), grouped=True):
        pytest.skip("this card lacks the format")
    assert _experts_problem("cuda", "grouped_triton", recipe) is None


DEPENDS = "an expert's bits depend on the other experts of its rank"


def test_the_check_of_the_experts_finds_a_scale_that_they_share():
    assert _experts_problem("cpu", "grouped_mm", "rowwise", emulate=True) is None
    assert _experts_problem("cpu", "grouped_mm", "tensorwise", emulate=True) == DEPENDS


@pytest.mark.parametrize("recipe", ["", "rowwise"])
@pytest.mark.parametrize("of_weights", [False, True])
def test_the_check_of_the_experts_finds_tiles_that_round_apart(of_weights, recipe):
    grouped_mm = torch.nn.functional.grouped_mm

    def with_two_tiles(a, b, offs):
        """On a card the choice follows the groups' mean size."""
        out, rows = grouped_mm(a, b, offs=offs), a.shape[b.dim() == 2]
        is_other = (b.dim() == 2) == of_weights and rows // len(offs) > 128
        return out * (1 + 2**-22) if is_other else out

    with mock.patch.object(torch.nn.functional, "grouped_mm", with_two_tiles):
        assert _experts_problem("cpu", "grouped_mm", recipe, emulate=True) == DEPENDS


@pytest.mark.parametrize("result", ["x", "scores", "w13", "w2", "b13"])
def test_the_check_of_the_experts_looks_at_every_gradient(result, monkeypatch):
    routed_experts = invariance_checks.routed_experts

    def broken(x, ids, scores, weights, **options):
        leaf = {"x": x, "scores": scores, **weights._asdict()}[result]
        leaf.register_hook(lambda grad: grad * (1 + 2**-22 * len(weights.w2)))
        return routed_experts(x, ids, scores, weights, **options)

    monkeypatch.setattr(invariance_checks, "routed_experts", broken)
    assert _experts_problem("cpu", "grouped_mm") == DEPENDS
