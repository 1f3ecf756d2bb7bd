import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import relative_gap
from tests.support.runs import TEXT, command
from tests.support.saves import (
    after_backward,
    assert_same_run,
    assert_same_tensors,
    history,
    names,
    saving,
    succeed,
    tensors,
)
from titanlite.checkpoint.store import read_state


def state(run, step):
    return read_state(run / f"checkpoint/step-{step}")


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_three_resumes_equal_an_unbroken_run_bit_for_bit(tmp_path, unbroken, mode):
    run = tmp_path / "run"
    for stop_in in (1, 3, 1, None):
        succeed(saving(run, f"--checkpoint.async_mode={mode}", steps=8), stop_in=stop_in)
    assert names(run) == [f"step-{n}" for n in (1, 2, 4, 5, 6, 8)]
    for step in (2, 6):
        assert_same_tensors(tensors(run, step), tensors(unbroken, step))
    assert_same_run(run, unbroken, 8)
    assert state(run, 8) | {"run": None} == state(unbroken, 8) | {"run": None}
    assert tensors(run, 8)["model.layers.0.moe.router.expert_bias"].any()
    assert command("compare", run, unbroken).status == 0


def test_other_rank_counts_go_on_from_the_same_row_with_the_same_batch(tmp_path, unbroken):
    run, split = tmp_path / "run", "--parallelism.expert_parallel_degree=2"
    for ranks, steps, more in [(1, 2, []), (2, 4, []), (4, 6, [split]), (1, 8, [])]:
        words = saving(run, "--training.global_batch_size=-1", *more, steps=steps)
        succeed(words, ranks)
        assert state(run, steps)["position"] == {
            "step": steps,
            "row": 8 * steps,
            "tokens": 128 * steps,
        }
        assert state(run, steps)["global_batch_size"] == 8
    np.testing.assert_allclose(
        history(run, ["step", "loss"]), history(unbroken, ["step", "loss"]), 1e-4
    )
    ours = tensors(run, 8)
    for name, expected in tensors(unbroken, 8).items():
        assert relative_gap(ours[name], expected) < 1e-4, name


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--activation_checkpoint.mode=full"),
        (1, "--compile.enable --compile.backend=eager"),
        (2, "--parallelism.expert_parallel_degree=2 --checkpoint.async_mode=async"),
        (
            4,
            "--parallelism.data_parallel_replicate_degree=2 --activation_checkpoint.mode=selective",
        ),
    ],
)
def test_what_is_stored_does_not_depend_on_the_layout(tmp_path, unbroken, ranks, flags):
    succeed(saving(tmp_path / "run", *flags.split(), steps=3), ranks)
    ours, expected = tensors(tmp_path / "run", 2), tensors(unbroken, 2)
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in expected.items()}
    for name, tensor in expected.items():
        assert relative_gap(ours[name], tensor) < 1e-4, name


def test_steps_after_the_checkpoint_are_recorded_once(half, unbroken):
    for name in ("metrics.jsonl", "gradients.jsonl"):
        lines = (unbroken / name).read_text().splitlines(keepends=True)
        (half / name).write_text("".join(lines[:5]) + lines[5][:7])
    succeed(saving(half, steps=6))
    assert_same_run(half, unbroken, 6)
    assert (half / "gradients.jsonl").read_text().splitlines(keepends=True) == lines[:6]


def test_a_finished_run_is_left_alone_until_it_is_extended(half, unbroken):
    before = (half / "metrics.jsonl").read_bytes()
    assert "already at step 4" in succeed(saving(half)).out
    assert (half / "metrics.jsonl").read_bytes() == before
    assert "training.steps was 4 and is 8" in succeed(saving(half, steps=8)).err
    assert_same_run(half, unbroken, 8)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--model.args.n_layers=3", "another model: n_layers was 2 and is 3"),
        ("--model.args.rope_theta=5.0", "rope_theta was 150000.0 and is 5.0"),
        ("--training.seq_len=8", "training.seq_len was 16 and is 8"),
        ("--debug.seed=2", "debug.seed was 1 and is 2"),
        ("--checkpoint.load_step=3", "has the steps [2, 4]"),
        ("--checkpoint.no-enable", "holds an earlier run's checkpoints"),
    ],
)
def test_a_change_that_cannot_resume_is_refused_with_the_difference(half, flag, expected):
    before = history(half)
    said = command(*saving(half, flag, steps=6))
    assert said.status == 2
    assert expected in said.err
    assert (history(half), names(half)) == (before, ["step-2", "step-4"])


def test_a_new_corpus_is_refused_unless_allowed_and_then_starts_once_at_its_first_row(half):
    (half.parent / "text.txt").write_text(TEXT.replace("7", "8"))
    said = command(*saving(half, steps=8))
    assert said.status == 2
    assert "source 1's content is other tokens" in said.err
    words = saving(half, "--checkpoint.allow_new_data", steps=8)
    assert "first row" in succeed(words, stop_in=2).err
    assert "first row" not in succeed(words).err
    assert state(half, 8)["position"] == {"step": 8, "row": 32, "tokens": 1024}


@pytest.mark.parametrize("shared", ["job.dump_folder", "checkpoint.folder"])
def test_two_live_jobs_cannot_share_a_folder(tmp_path, shared):
    more = [f"--{shared}={tmp_path}/shared"]
    second = []

    def start_another(n, _):
        if n == 1:
            second.append(command(*saving(tmp_path / "two", *more, steps=1)))

    with after_backward(start_another):
        assert command(*saving(tmp_path / "one", *more, steps=1)).status == 0
    assert second[0].status == 2
    assert (
        f"another job is running in {tmp_path}/shared. Stop it, or change {shared}" in second[0].err
    )
    succeed(saving(tmp_path / "one", *more, steps=2))


@pytest.mark.parametrize("path", ["absent", "text.txt", "empty"])
def test_a_wrong_initial_path_is_an_error_not_a_fresh_start(tmp_path, path):
    (tmp_path / "empty").mkdir()
    said = command(*saving(tmp_path / "run", f"--checkpoint.initial_load_path={tmp_path / path}"))
    assert said.status == 2
    assert str(tmp_path / path) in said.err
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_an_initial_load_takes_only_the_weights(half):
    run = half.with_name("new")
    succeed(saving(run, f"--checkpoint.initial_load_path={half}", "--optimizer.lr=0", steps=1))
    assert (state(run, 1)["position"]["row"], state(run, 1)["optimizer_updates"]) == (8, 1)
    assert torch.equal(tensors(run, 1)["model.norm.weight"], tensors(half, 4)["model.norm.weight"])


def test_a_full_initial_load_goes_on_elsewhere_and_then_resumes_its_own_checkpoints(half, unbroken):
    run = half.with_name("new")
    load = [f"--checkpoint.initial_load_path={half}", "--checkpoint.no-initial-load-model-only"]
    succeed(saving(run, *load, steps=8), stop_in=1)
    assert f"Resuming from {run}/checkpoint/step-5" in succeed(saving(run, *load, steps=8)).out
    assert history(run) == history(unbroken)[4:]
    assert_same_tensors(tensors(run, 8), tensors(unbroken, 8))
    assert names(half) == ["step-2", "step-4"]


def test_load_step_goes_back_and_keeps_the_later_checkpoints_aside(half, unbroken):
    succeed(saving(half, "--checkpoint.load_step=2", steps=6))
    assert names(half) == ["step-2", "step-4", "step-4.superseded", "step-6"]
    assert_same_run(half, unbroken, 6)


def test_load_only_saves_nothing_and_leaves_the_run_to_be_resumed_without_a_gap(half, unbroken):
    for _ in range(2):
        succeed(saving(half, "--checkpoint.load_only", "--checkpoint.load_step=2", steps=6))
        assert history(half) == history(unbroken)[2:6]
        assert names(half) == ["step-2", "step-4"]
    succeed(saving(half, steps=6))
    assert_same_run(half, unbroken, 6)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("interval=3", "checkpoint/step-3 checkpoint/step-4"),
        ("keep_latest_k=1", "checkpoint/step-4"),
        ("enable_first_step_checkpoint", "checkpoint/step-1 checkpoint/step-2 checkpoint/step-4"),
        ("folder=saves", "saves/step-2 saves/step-4"),
        ("no-enable", ""),
    ],
)
def test_keys_decide_which_steps_are_kept_and_where(tmp_path, flag, expected):
    run = tmp_path / "run"
    succeed(saving(run, f"--checkpoint.{flag}"))
    assert sorted(str(path.relative_to(run)) for path in run.glob("*/*step-*")) == expected.split()


def test_a_last_save_of_weights_alone_keeps_the_full_one_before_it(tmp_path, unbroken):
    run = tmp_path / "run"
    more = ["last_save_model_only", "export_dtype=bfloat16", "keep_latest_k=1"]
    succeed(saving(run, *(f"--checkpoint.{flag}" for flag in more)))
    weights = {n: t for n, t in tensors(unbroken, 4).items() if n.startswith("model.")}
    expected = {n: t if n.endswith("expert_bias") else t.bfloat16() for n, t in weights.items()}
    assert_same_tensors(tensors(run, 4), expected)
    assert "holds only weights" in command(*saving(run, steps=6)).err
    succeed(saving(run, "--checkpoint.load_step=2", steps=6))
    assert_same_run(run, unbroken, 6)


def test_the_last_save_can_be_exported_and_a_new_run_can_start_from_it(tmp_path):
    run, new, unbiased = tmp_path / "run", tmp_path / "new", "--moe.bias_update_rate=0"
    assert "balancing bias" in command(*saving(run, "--checkpoint.last_save_in_hf")).err
    succeed(saving(run, "--checkpoint.last_save_in_hf", unbiased, steps=1))
    exported, norm = run / "checkpoint/step-1-hf", tensors(run, 1)["model.norm.weight"]
    assert json.loads((exported / "config.json").read_text())["model_type"] == "gpt_oss"
    assert torch.equal(load_file(next(exported.glob("*.safetensors")))["model.norm.weight"], norm)
    load = ["--checkpoint.initial_load_in_hf", f"--model.hf_assets_path={exported}"]
    succeed(saving(new, *load, "--optimizer.lr=0", steps=1))
    assert torch.equal(tensors(new, 1)["model.norm.weight"], norm)
