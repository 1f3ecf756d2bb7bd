"""Nothing deletes or overwrites another run's files, a user's edit, or a record."""

import os
import shutil
from unittest import mock

import pytest
import torch

from tests.support.runs import command
from tests.support.saves import assert_same_run, history, names, saving, succeed
from titanlite import load_config, load_model
from titanlite.checkpoint import store
from titanlite.errors import UserError
from titanlite.train import checkpointer

ONE_STEP = "--job.time_limit_minutes=1e-9"


def test_checkpoints_elsewhere_are_resumed_only_by_their_own_run(tmp_path):
    shared = f"--checkpoint.folder={tmp_path / 'checkpoint'}"
    succeed(saving(tmp_path / "a", shared, steps=2))
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    for other in ("b", "copy"):
        said = command(*saving(tmp_path / other, shared, "--checkpoint.keep_latest_k=1"))
        assert said.status == 2
        assert f"another run, the one in {tmp_path / 'a'}" in said.err
    assert store.saved_steps(tmp_path / "checkpoint") == [2]
    (tmp_path / "a").rename(tmp_path / "moved")
    assert "Resuming from" in succeed(saving(tmp_path / "moved", shared, steps=3)).out
    assert "Resuming from" in succeed(saving(tmp_path / "b", shared, "--checkpoint.take_over")).out


def test_purging_spares_another_runs_checkpoint(half, unbroken):
    shutil.rmtree(half / "checkpoint/step-2")
    shutil.copytree(unbroken / "checkpoint/step-2", half / "checkpoint/step-2")
    succeed(saving(half, "--checkpoint.keep_latest_k=1", steps=6))
    assert names(half) == ["step-2", "step-6"]


def test_going_back_happens_once_for_each_attempt_and_keeps_the_later_records(half):
    before = (half / "metrics.jsonl").read_text().splitlines()
    back = saving(half, "--checkpoint.load_step=2", "--optimizer.lr=0.1", ONE_STEP)
    for step in (3, 4):
        succeed(back)
        assert len(history(half)) == step
    assert (half / "earlier/after-step-2-1/metrics.jsonl").read_text().splitlines() == before[2:]
    assert (
        "Resuming from " + str(half / "checkpoint/step-2")
        in succeed([*back, "--optimizer.lr=0.2"]).out
    )


def test_a_finished_runs_records_come_back_after_a_replay(half, unbroken):
    succeed(saving(half, "--checkpoint.load_only", "--checkpoint.load_step=2"))
    assert len(history(half)) == 2
    assert "already at step 4" in succeed(saving(half)).out
    assert_same_run(half, unbroken, 4)


def test_an_edited_config_stays_and_the_resolved_one_goes_beside_it(half):
    succeed(saving(half, steps=5))
    assert not (half / "config.resolved.toml").exists()
    edited = "# my notes\n" + (half / "config.toml").read_text()
    (half / "config.toml").write_text(edited)
    for steps in (6, 7):
        succeed(saving(half, steps=steps))
    assert (half / "config.toml").read_text() == edited
    assert load_config(half / "config.resolved.toml").training.steps == 7


def test_a_flag_does_not_stay_in_the_config_that_a_run_is_launched_from(half):
    succeed(saving(half, steps=5))  # The copied run's config now names this folder.
    words = ["train", half / "config.toml", "--training.steps=7"]
    succeed([*words, ONE_STEP])
    assert "Training is complete" in succeed(words).out


def test_an_edit_of_the_resolved_config_is_kept_too(half):
    for name, steps in (("config.toml", 5), ("config.resolved.toml", 6)):
        (half / name).write_text("# my notes\n" + (half / name).read_text())
        succeed(saving(half, steps=steps))
    assert (half / "config.edited-1.toml").read_text().startswith("# my notes")


def test_a_replay_asked_for_in_the_runs_own_config_loses_no_record(half, unbroken):
    succeed(saving(half, steps=5))
    own = (half / "config.toml").read_text()
    (half / "config.toml").write_text(own.replace("load_only = false", "load_only = true"))
    succeed(["train", half / "config.toml", "--checkpoint.load_step=2"])
    (half / "config.toml").write_text(own)
    succeed(saving(half, steps=6))
    assert_same_run(half, unbroken, 6)


def test_going_back_sets_a_later_export_aside(tmp_path):
    words = saving(tmp_path / "run", "--moe.bias_update_rate=0")
    succeed([*words, "--checkpoint.last_save_in_hf"])
    succeed([*words, "--checkpoint.load_step=2"])
    assert names(tmp_path / "run") == [
        "step-2",
        "step-4",
        "step-4-hf.superseded",
        "step-4.superseded",
    ]


def test_the_linked_base_is_that_of_the_launch_that_saved(half, tmp_path):
    for step in (2, 4):
        shutil.rmtree(tmp_path / "lora/checkpoint/step-1", ignore_errors=True)
        base = f"--checkpoint.initial_load_path={half}/checkpoint/step-{step}"
        succeed(saving(tmp_path / "lora", "--lora.rank=4", base, steps=1))
    assert store.read_state(tmp_path / "lora/checkpoint/base")["position"]["step"] == 4


def test_the_same_command_retries_a_failed_export(tmp_path):
    words = saving(tmp_path / "run", "--checkpoint.last_save_in_hf", "--moe.bias_update_rate=0")
    with mock.patch.object(checkpointer, "export", side_effect=UserError("the disk is full")):
        assert command(*words).status == 2
    for _ in range(2):
        succeed(words)
    assert names(tmp_path / "run") == ["step-2", "step-4", "step-4-hf"]


def test_weights_that_cannot_be_exported_are_refused_before_the_first_step(half, tmp_path):
    start = f"--checkpoint.initial_load_path={half}", "--moe.bias_update_rate=0"
    words = saving(tmp_path / "next", *start, "--checkpoint.last_save_in_hf")
    said = command(*words)
    assert said.status == 2 and "step: " not in said.out
    succeed([*words, said.err.split("Pass ")[1].strip().rstrip(".")])


def test_an_export_fills_an_existing_folder_in_place(tmp_path, monkeypatch):
    succeed(saving(tmp_path / "run", "--moe.bias_update_rate=0", steps=1))
    (tmp_path / "out/lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "out")
    assert command("export", tmp_path / "run", ".").status == 0
    assert {"config.json", "model.safetensors.index.json"} < set(os.listdir())
    assert not [name for name in os.listdir() if name.startswith(".")]


def test_a_finished_run_names_what_was_changed_and_a_schedule_its_idle_steps(half):
    assert "optimizer.lr was" in succeed(saving(half, "--optimizer.lr=0.5")).err
    said = succeed(saving(half, "--lr_scheduler.total_steps=4", steps=5))
    assert "run at a rate of 0." in said.err


@pytest.fixture
def project(half, tmp_path):
    """A base run and a LoRA run on it, with the adapted model's logits."""
    lora = "--lora.rank=4", f"--checkpoint.initial_load_path={half}"
    succeed(saving(tmp_path / "lora", *lora, steps=2))
    return lora, load_model(tmp_path / "lora")(torch.arange(8)[None])


def test_adapters_outlive_their_base_runs_purge(project, half, tmp_path):
    lora, logits = project
    succeed(saving(half, "--checkpoint.keep_latest_k=1", steps=6))
    assert names(half) == ["step-6"]
    assert torch.equal(load_model(tmp_path / "lora")(torch.arange(8)[None]), logits)
    assert "Resuming from" in succeed(saving(tmp_path / "lora", *lora, steps=3)).out


def test_a_base_is_found_beside_a_moved_run_or_can_be_named(project, half, tmp_path):
    _, logits = project
    shutil.rmtree(tmp_path / "lora/checkpoint/base")
    (moved := tmp_path / "moved").mkdir()
    for name in ("run", "lora"):
        (tmp_path / name).rename(moved / name)
    assert torch.equal(load_model(moved / "lora")(torch.arange(8)[None]), logits)
    (moved / "run").rename(tmp_path / "elsewhere")
    generate = "generate", moved / "lora", "--prompt=a", "--max-new-tokens=1"
    assert "--base" in command(*generate).err
    assert command(*generate, "--base", tmp_path / "elsewhere").status == 0
    wrong = command(*generate, "--base", tmp_path / "elsewhere/checkpoint/step-2")
    assert wrong.status == 2 and "holds other weights" in wrong.err


@pytest.mark.parametrize(
    "words",
    [
        ["config", "--job.dump_folder=bucket://lab/run"],
        ["config", "--checkpoint.folder=bucket://lab/run"],
        ["config", "--training.dataset_path=bucket://lab/run"],
        ["config", "bucket://lab/run"],
        ["prepare", "a.txt", "--out=bucket://lab/run"],
        ["prepare", "bucket://lab/run", "--out=shards"],
        ["export", "bucket://lab/run", "out"],
        ["export", "run", "bucket://lab/run"],
    ],
)
def test_an_address_is_refused_wherever_a_path_is_taken(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = command(*words)
    assert said.status == 2 and "the address bucket://lab/run" in said.err
    assert not os.listdir()
