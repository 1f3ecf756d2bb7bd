"""A plug-in's mistake is named. It never gives a wrong result in silence."""

import pytest

from tests.support.layouts import options
from tests.support.plugins import MISTAKES, MODEL_PARTS, example
from tests.support.ranks import on_ranks
from tests.support.runs import command, job
from tests.support.saves import saving, succeed

SHALLOW = "--model.args.n_layers=1"


def llama(tmp_path, *words):
    return job(tmp_path / "run", MISTAKES, SHALLOW, *words, family="llama3")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.args.feed_forwards=plain_tensor", "has the plain tensor table"),
        ("model.args.feed_forwards=childs_rule", "for w2.weight, which is not its own"),
        ("model.args.feed_forwards=parents_reset", "cannot fill the modules inside it"),
        ("model.args.feed_forwards=filled", "w2 (Linear) had its weight filled"),
        ("model.args.feed_forwards=filled_after_reset", "w2 (Linear) had its bias filled"),
        ("model.args.feed_forwards=tied", "w3.weight is also layers.0.feed_forward.w1.weight"),
        ("model.args.norm=running", "forward changed the buffer layers.0.attention_norm."),
        ("training.callbacks=forgetful", "Add a load_state_dict to Forgetful"),
        ("optimizer.name=wrapper", "return a list of them"),
        ("training.extra_losses=returned", "Pass it to context.add_loss"),
        ("training.extra_losses=averaged", "do not take their mean"),
        ("training.extra_losses=router", "logs 'z_loss', and so does titanlite"),
    ],
)
def test_a_mistake_is_refused_before_any_step_is_recorded(tmp_path, word, message):
    said = command("train", *llama(tmp_path, "--checkpoint.enable", f"--{word}"))
    assert said.status == 2 and message in said.err, said.err
    assert not list(tmp_path.glob("run/checkpoint/*"))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.args.feed_forwards=counted", "Counted adds 'one'"),
        ("training.extra_losses=averaged", "the loss 'averaged' does not declare tensor"),
    ],
)
def test_a_sum_that_tensor_parallelism_would_change_is_refused(tmp_path, word, message):
    said, _ = on_ranks(2, command, "train", *llama(tmp_path, f"--{word}", *options("tensor")))
    assert said.status == 2 and message in said.err, said.err


@pytest.mark.parametrize(
    ("family", "words", "keys"),
    [
        ("qwen3", [MODEL_PARTS, "--model.args.mixers=convolution"], "qk_norm"),
        ("gpt_oss", [MODEL_PARTS, "--model.args.mixers=convolution"], "sliding_window"),
        ("deepseek_v3", [example("gated_attention"), "--model.args.mixers=gated"], "kv_lora_rank"),
    ],
)
def test_a_key_that_a_mixer_does_not_handle_is_refused(tmp_path, family, words, keys):
    said = command("config", *job(tmp_path / "run", *words, family=family))
    assert said.status == 2 and f"the model sets {keys}, which the mixer" in said.err


def test_state_that_a_resume_would_change_or_drop_is_named(tmp_path):
    words = [MISTAKES, SHALLOW, "--training.callbacks=late"]
    said = succeed(saving(tmp_path / "run", *words, steps=2), ranks=2)
    assert "The ranks disagree on callbacks.late.sums" in said.out + said.err
    said = command(*saving(tmp_path / "run", *words))
    assert said.status == 2 and "has callbacks.late.sums, and this job has no such" in said.err


@pytest.mark.parametrize(
    ("words", "notice"),
    [
        ([example("lion"), "--lion.beta1=0.5"], "picks nothing from the plug-in"),
        ([example("lion"), "--optimizer.name=lion", "--optimizer.eps=1"], "them: optimizer.eps"),
        (["--model.args.hidden_dim=8"], "hidden_dim (the model has no dense layer)"),
    ],
)
def test_a_setting_that_does_nothing_gets_a_notice(tmp_path, words, notice):
    said = succeed(["train", *job(tmp_path / "run", SHALLOW, *words)])
    assert notice in said.out + said.err
