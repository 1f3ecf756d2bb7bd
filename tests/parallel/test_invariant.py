"""`debug.layout_invariant` in the step. all_invariant.py has the long runs."""

import math

import numpy as np
import pytest
import torch

from tests.support.invariant import MODE, P, assert_invariant, on_fewest_ranks, train, words
from tests.support.jobs import FAMILIES, make_state, observe, random_batch, relative_gap, whole
from tests.support.layouts import fill_zeros
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.errors import UserError
from titanlite.parallel.shards import local
from titanlite.runtime.device import determinism
from titanlite.train.job import resolve_job
from titanlite.train.passes import forward_backward
from titanlite.train.step import train_step


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("gpt_oss", 2, "exact op"),
        ("gpt_oss", 2, "pipeline"),
        ("llama3", 2, "short tied pipeline full"),
        slow("gpt_oss", 2, "short three_experts"),
        slow("llama3", 2, "short either_order"),
        slow("gpt_oss", 3, "experts"),
        slow("gpt_oss", 4, "replicate expert"),
        slow("deepseek_v3", 4, "short tensor expert4"),
        slow("qwen3", 2, "short lora expert experts"),
        slow("llama3", 2, "short dropout pipeline"),
    ],
)
def test_a_layout_has_the_bits_of_the_fewest_ranks(family, ranks, names):
    reports, _ = assert_invariant(family, ranks, names, 2)
    assert "lora" in names or all(each.grad_norm > 0.05 for each in reports)  # So they are clipped.


def test_a_replayed_step_has_them_too():
    reports, _ = assert_invariant("gpt_oss", 2, "overflowing", 2)
    assert [(each.replayed, each.exact_dispatch) for each in reports] == [
        (True, True),
        (False, True),
    ]


def test_without_the_mode_the_same_runs_differ():
    (one, _), (two, _) = (train(ranks, words("llama3", "short"), 1) for ranks in (1, 2))
    assert ((one[0].checksums - two[0].checksums) % 2**32).any()


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("gpt_oss", 2, "expert tied"),
        *(slow(family, 1, "") for family in FAMILIES),
        slow("gpt_oss", 4, "tensor expert lora"),
        slow("gpt_oss", 4, "tensor context"),
    ],
)
def test_gradients_and_statistics_are_those_of_the_ordinary_mode(family, ranks, names):
    ordinary, exact = (
        observe(ranks, words(family, f"short {names}", *mode), 1, fill_zeros)
        for mode in ([], [MODE])
    )
    assert exact.gradients.keys() == ordinary.gradients.keys()
    for name, gradient in ordinary.gradients.items():
        assert relative_gap(exact.gradients[name], gradient) < 1e-6, name
    ours, theirs = exact.reports[0], ordinary.reports[0]
    assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-6)
    assert ours.named == pytest.approx(theirs.named, rel=1e-6)
    np.testing.assert_allclose(ours.router_entropy, theirs.router_entropy, rtol=1e-6)


def scaled_gradients(flags, scale):
    config = load_config(None, flags)
    with determinism(config.debug):
        state = make_state(config)
        batch = random_batch(config, state.world, 1)
        stats = forward_backward(state, batch._replace(tokens=batch.tokens / scale), {}).read()
    return stats, {name: whole(p.grad) for name, p in state.optimizer.parameters.items()}


def test_the_norm_is_right_for_gradients_as_small_as_a_large_models():
    flags = words("llama3", "short")
    stats, _ = on_ranks(2, scaled_gradients, [*flags, MODE], 1e-6)[0]
    _, plain = on_ranks(2, scaled_gradients, flags, 1e-6)[0]
    sizes = [each.abs().mean().item() for each in plain.values()]
    assert min(sizes) < 1e-9 and max(sizes) < 1e-7
    for name, gradient in plain.items():
        expected = gradient.double().norm().item()
        assert stats.grad_norms[name] == pytest.approx(expected, rel=1e-5, abs=0), name


def spoiled_step(flags, fault):
    """Take a step that only rank 1 spoils, and then a sound one."""
    config = load_config(None, flags)
    with determinism(config.debug):
        state = make_state(config)
        before = local(state.model.norm.weight).clone()
        batch = spoiled = random_batch(config, state.world, 1)
        if state.world.rank == 1:
            spoiled = batch._replace(tokens=batch.tokens / fault)
        first = train_step(state, spoiled, 1e-3, {})
        is_unchanged = torch.equal(local(state.model.norm.weight), before)
        return first.skipped, is_unchanged, train_step(state, batch, 1e-3, {}).skipped


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (1e7, "outside the range that debug.layout_invariant sums exactly, in "),
        (math.nan, "the gradient is not finite in "),
    ],
)
def test_a_gradient_that_cannot_be_summed_exactly_skips_the_step(fault, reason):
    flags = words("llama3", "short replicate", MODE)
    for skipped, is_unchanged, next_skipped in on_ranks(2, spoiled_step, flags, fault):
        assert reason in skipped and "output.weight" in skipped
        assert is_unchanged and next_skipped is None


def test_max_loss_comes_from_each_microbatch():
    reports, _ = on_fewest_ranks("gpt_oss", "", 2)
    assert len(set(reports[0].losses)) == 12


def job_of(ranks, *flags):
    return resolve_job(load_config(None, words("gpt_oss", "", MODE, *flags)), ranks, None)


def test_the_mode_is_deterministic_and_uncompiled_on_one_thread():
    job = job_of(1, "--debug.no-deterministic", "--compile.enable")
    assert job.config.debug.deterministic and not job.config.compile.enable
    assert not job.kernels.experts_compiler and not job.kernels.loss_compiler
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    with determinism(job.config.debug):
        inside = torch.get_num_threads()
    after = torch.get_num_threads()
    torch.set_num_threads(threads)
    assert (inside, after) == (1, 3)


@pytest.mark.parametrize(
    ("ranks", "flags", "batching"),
    [
        (3, [], (24, 2, 4, 1)),
        (4, [f"{P}pipeline_parallel_degree=2"], (24, 2, 6, 6)),
        (2, [f"{P}pipeline_parallel_degree=2", "--training.global_batch_size=-1"], (2, 1, 2, 2)),
        (
            2,
            [f"{P}pipeline_parallel_degree=2", f"{P}pipeline_parallel_microbatch_size=1"],
            (24, 1, 24, 24),
        ),
    ],
)
def test_the_microbatch_is_the_one_that_the_config_names(ranks, flags, batching):
    assert tuple(vars(job_of(ranks, *flags).batching).values()) == batching


@pytest.mark.parametrize(
    ("ranks", "flags", "expected"),
    [
        (8, [], r"training.local_batch_size = 2.* use 1, 2, 3, 4, 6 or 12 rank"),
        (8, [f"{P}expert_parallel_degree=4"], "use 4 or 12 rank"),
        (10, [f"{P}pipeline_parallel_degree=2"], "use 2, 4, 6, 8 or 12 rank"),
        (1, ["--training.global_batch_size=5"], "does not divide training.global_batch_size = 5"),
        (
            2,
            [f"{P}pipeline_parallel_degree=2", "--training.global_batch_size=2"],
            "a multiple of 4",
        ),
        (1, ["--debug.deterministic_warn_only"], "cannot hold with debug.deterministic_warn_only"),
        (1, ["--kernels.experts=reference"], "cannot hold with kernels.experts"),
        (
            1,
            [
                "--model.converters=quantize.grouped_mm.float8",
                "--quantize.grouped_mm.float8.recipe_name=tensorwise",
            ],
            "cannot hold with quantize.grouped_mm.float8.recipe_name",
        ),
    ],
)
def test_what_would_break_the_promise_is_refused_by_name(ranks, flags, expected):
    with pytest.raises(UserError, match=expected):
        job_of(ranks, *flags)
