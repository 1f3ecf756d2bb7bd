"""Schedules, optimizers, losses, callbacks, sources and config sections from a plug-in."""

import json
import math

import pytest
import torch

from tests.support.jobs import flags, make_state, metrics
from tests.support.models import one_rank
from tests.support.plugins import TRAINING_PARTS
from tests.support.runs import command, job, train
from tests.support.saves import assert_same_run, history, saving, succeed
from titanlite import cli, load_config

PLUGIN = [TRAINING_PARTS, "--model.args.n_layers=1"]
COUNTING = [*PLUGIN, "--training.dataset=counting", "--training.dataset_path=None"]


def test_a_schedule_sets_each_steps_rate(tmp_path):
    train(tmp_path / "run", *PLUGIN, "--lr_scheduler.name=halving", "--optimizer.lr=0.008")
    assert [line["lr"] for line in metrics(tmp_path / "run")] == [0.004, 0.002, 0.001]


def test_optimizers_see_the_initial_weights_and_keep_their_groups_own_rates():
    config = load_config(None, flags("llama3", *PLUGIN, "--optimizer.name=two"))
    with one_rank():
        state = make_state(config)
        embedding, head = state.model.tok_embeddings.weight, state.model.output.weight
        before = [weight.detach().clone() for weight in (embedding, head)]
        for _ in range(3):
            for weight in state.model.parameters():
                weight.grad = torch.ones_like(weight)
            state.optimizer.step(0.001, 1.0)
    torch.testing.assert_close(embedding, before[0] - 3 * 0.03)
    torch.testing.assert_close(head, before[1] - 3 * 0.001 / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("NAdam", 1), ("NAdam", 2), ("two", 2)])
def test_an_optimizer_resumes_bit_for_bit(tmp_path, name, ranks):
    chosen = f"--optimizer.name={name}"
    for folder, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
        succeed(saving(tmp_path / folder, *PLUGIN, chosen, steps=steps), ranks)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 4)
    said = command("plan", *job(tmp_path / "run", *PLUGIN, chosen), "--gpus=2")
    assert said.status == 0, said.err


def test_a_resume_with_another_optimizer_is_refused(tmp_path):
    succeed(saving(tmp_path / "run", *PLUGIN, steps=2))
    said = command(*saving(tmp_path / "run", *PLUGIN, "--optimizer.name=nadam"))
    assert said.status == 2 and "Restore the optimizer" in said.err


def test_a_callback_is_called_at_each_point_and_logs_its_own_metrics(tmp_path):
    run, words = tmp_path / "run", [*PLUGIN, "--training.callbacks=diary", "--validation.enable"]
    words += ["--training.holdout=0.2", "--validation.seq_len=16", "--validation.steps=1"]
    succeed(saving(run, *words, steps=2), ranks=2, scales={2: math.nan})
    succeed(saving(run, *words, steps=3), ranks=2)
    first = "start 0, before 1, after 1, validation 1, validation 2, save 2, end 2"
    second = "start 2, before 3, after 3, validation 3, save 3, end 3"
    assert (run / "diary.txt").read_text().splitlines() == f"{first}, {second}".split(", ")
    line = metrics(run)[0]
    assert line["perplexity"] == pytest.approx(math.exp(line["validation_loss"]))
    norms = json.loads((run / "gradients.jsonl").read_text().splitlines()[0])["gradients"]
    assert line["norm_gradient"] == pytest.approx(norms["norm.weight"][0])


def test_an_error_in_a_callback_keeps_its_traceback(tmp_path):
    with pytest.raises(KeyError, match="a slip") as raised:
        command("train", *job(tmp_path / "run", *PLUGIN, "--training.callbacks=failing"))
    assert raised.traceback[-1].path.name == "training_parts.py"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--training.callbacks=unsaveable", "cannot hold callbacks.unsaveable.seen"),
        ("--training.callbacks=diary,diary", "has a name twice"),
        ("--training.callbacks=dairy", "Did you mean diary?"),
        ("--training.extra_losses=clashing", "a plug-in logs 'grad_norm'"),
        ("--counting.stride=wide", "counting.stride"),
        ("--counting.strid=2", "Did you mean counting.stride?"),
    ],
)
def test_a_mistake_is_named_before_any_step_is_recorded(tmp_path, word, message):
    said = command(*saving(tmp_path / "run", *PLUGIN, word))
    assert said.status == 2 and message in said.err
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_sources_rows_are_trained_on_in_order_and_resume_on_other_ranks(tmp_path):
    run, words = tmp_path / "run", [*COUNTING, "--training.extra_losses=label_mean"]
    succeed(saving(run, *words, "--counting.stride=2", steps=2))
    succeed(saving(run, *words, "--counting.stride=2", steps=3), ranks=2)
    # Row r has the labels r + 2, r + 4, ..., r + 32, and a step has 8 rows.
    assert history(run, ["label_mean"]) == [(17 + 3.5,), (17 + 11.5,), (17 + 19.5,)]
    said = command(*saving(run, *words, "--counting.stride=3"))
    assert said.status == 2 and "was trained on other rows" in said.err


def test_a_section_is_in_the_help_and_in_the_runs_config(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", "--help", TRAINING_PARTS])
    assert "counting.stride" in capsys.readouterr().out
    train(tmp_path / "run", *COUNTING, "--counting.stride=5", "--counting.bounds=0.5,2")
    section = load_config(tmp_path / "run/config.toml").counting
    assert (section.stride, section.bounds) == (5, (0.5, 2.0))
