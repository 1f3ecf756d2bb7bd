"""Whole runs under `debug.layout_invariant`, and what `compare` says of them."""

import json
import shutil

import pytest

from tests.support.invariant import MODE, P
from tests.support.jobs import metrics
from tests.support.runs import command
from tests.support.saves import assert_same_run, saving, succeed

FLAGS = (
    *(MODE, "--model.args.n_layers=2", "--training.local_batch_size=1"),
    *("--training.global_batch_size=12", "--training.max_norm=0.05", "--training.holdout=0.2"),
    *("--validation.enable", "--validation.seq_len=16", "--validation.local_batch_size=2"),
    *("--validation.steps=5", "--validation.freq=1"),
)
STEPS = 3


def run(folder, *more, ranks=1, steps=STEPS):
    return succeed(saving(folder, *FLAGS, *more, steps=steps), ranks)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invariant") / "alone"
    run(folder)
    return folder


def numbers(folder):
    keys = "loss", "max_loss", "grad_norm", "validation_loss", "validation_bits_per_byte"
    return [[line[key] for key in keys] for line in metrics(folder)]


def edit(folder, step, **values):
    lines = metrics(folder)
    lines[step - 1] |= values
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.slow
def test_a_run_that_moves_from_four_ranks_to_three_to_one_has_the_bits_of_one_that_did_not(alone):
    moved = alone.with_name("moved")
    run(moved, f"{P}expert_parallel_degree=2", f"{P}pipeline_parallel_degree=2", ranks=4, steps=1)
    run(moved, "--activation_checkpoint.mode=full", ranks=3, steps=2)
    assert "From here the bits differ" not in run(moved).err
    assert_same_run(moved, alone, STEPS)
    assert numbers(moved) == numbers(alone)
    assert (moved / "gradients.jsonl").read_text() == (alone / "gradients.jsonl").read_text()


def test_compare_expects_two_layouts_to_agree_and_names_what_does_not(alone):
    other = alone.with_name("other")
    run(other, f"{P}expert_parallel_degree=2", "--activation_checkpoint.mode=full", ranks=2)
    assert numbers(other) == numbers(alone)
    said = command("compare", alone, other)
    assert said.status == 0
    assert "activation_checkpoint.mode: none | full  (should leave the bits alone)" in said.out
    assert "Both runs are layout-invariant, so they should agree bit for bit" in said.out

    edit(other, 2, validation_loss=metrics(other)[1]["validation_loss"] + 1e-12)
    said = command("compare", alone, other)
    assert said.status == 1 and "First difference at step 2: validation_loss" in said.out
    assert "No setting explains that" in said.out


def test_another_microbatch_is_named_by_a_resume_and_by_compare(alone):
    changed = alone.with_name("changed")
    run(changed, steps=2)
    said = run(changed, "--training.local_batch_size=2", "--compile.enable")
    assert "the microbatch was 1 and is 2" in said.err
    assert "compile.enable is turned off" in said.err
    said = command("compare", alone, changed)
    assert said.status == 1 and "does not cover run.microbatch" in said.out
    assert "Gradients first differ at step 3" in said.out
    assert "Backward reaches output.weight first" in said.out
    assert "No setting explains" not in said.out


def test_a_replay_meets_the_steps_of_its_run(alone):
    start = f"--checkpoint.initial_load_path={alone}/checkpoint/step-2"
    run(alone.with_name("replay"), start, "--checkpoint.no-initial-load-model-only")
    said = command("compare", alone, alone.with_name("replay"))
    assert "The 1 steps that both have agree bit for bit" in said.out


def test_compare_looks_past_a_step_that_both_runs_skipped(alone):
    folders = [shutil.copytree(alone, alone.with_name(name)) for name in ("skips", "skips too")]
    for folder in folders:
        edit(folder, 1, grad_norm=None, skipped=True)
    said = command("compare", *folders)
    assert said.status == 0 and "Both runs skipped 1 step(s), first step 1" in said.out
    edit(folders[0], 3, loss=1.0)
    assert "First difference at step 3" in command("compare", *folders).out
