"""Mixers, feed-forwards, norms, routers and families from a plug-in."""

import json

import pytest
import torch

from tests.support.jobs import assert_same_training, flags, make_state, observe, relative_gap
from tests.support.layouts import options
from tests.support.models import one_rank
from tests.support.plugins import MODEL_PARTS
from tests.support.runs import command, job, train
from tests.support.saves import assert_same_run, history, saving, succeed
from tests.support.shipped import recompute
from titanlite import load_config, load_model
from titanlite.tools.generate import Generator, Sampling

SHALLOW = "--model.args.n_layers=2"
HYBRID = [MODEL_PARTS, "--model.name=hybrid"]
DROPOUT = [
    *HYBRID,
    "--model.args.mixers=noisy,attention",
    "--model.args.norm=noisy",
    "--mlp.dropout=0.5",
]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "expert full"),
        (4, "pipeline replicate experts"),
        pytest.param(2, "compile", marks=pytest.mark.slow),
        pytest.param(2, "compile op expert", marks=pytest.mark.slow),
    ],
)
def test_parts_of_pytorchs_own_modules_train_on_any_layout_as_in_one_process(ranks, layout):
    words = flags("llama3", *HYBRID)
    actual, expected = observe(ranks, [*words, *options(layout)], 2), observe(1, words, 2)
    assert_same_training(actual, expected)
    assert actual.reports[0].named == pytest.approx(expected.reports[0].named, rel=1e-5)
    assert {"layers.0.attention.conv.weight", "norm.bias"} < expected.gradients.keys()


def test_parts_that_declare_tensor_and_context_parallelism_get_them():
    words = flags(
        "llama3", MODEL_PARTS, "--model.args.feed_forwards=mlp", "--model.args.norm=layer"
    )
    actual, expected = observe(4, [*words, *options("tensor context")], 2), observe(1, words, 2)
    assert_same_training(actual, expected)
    assert actual.reports[0].named == pytest.approx(expected.reports[0].named, rel=1e-5)


@pytest.mark.parametrize("kind", ["tensor", "context"])
@pytest.mark.parametrize(
    ("word", "part"),
    [
        ("mixers=attention,convolution", "the mixer 'convolution'"),
        ("norm=noisy", "the norm 'noisy'"),  # Its parent class declares both.
        ("router=softplus", "the router 'softplus'"),
    ],
)
def test_a_layout_that_a_part_does_not_declare_is_refused_by_name(tmp_path, kind, word, part):
    words = job(tmp_path / "run", MODEL_PARTS, f"--model.args.{word}", *options(kind))
    said = command("plan", *words, "--gpus=2")
    assert said.status == 2
    assert f"{kind}_parallel_degree = 2, but {part} does not declare" in said.err


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_block_with_dropout_has_the_same_gradients_in_every_recompute_mode(ranks):
    words = flags("llama3", *DROPOUT, "--training.local_batch_size=2")
    expected = observe(ranks, words, 0, keep_every_tensor).gradients
    for mode in ("none", "experts", "op", "2", "full"):
        actual = observe(ranks, [*words, *recompute(mode)], 0).gradients
        assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
    without = observe(ranks, [*words, "--mlp.dropout=0"], 0).gradients
    assert relative_gap(without["norm.weight"], expected["norm.weight"]) > 1e-2


def keep_every_tensor(state):
    """Take the wrapper off each block's norms, which leaves plain autograd."""
    for block in state.model.blocks.values():
        del block.attention_norm.forward, block.ffn_norm.forward


def test_a_block_with_dropout_resumes_bit_for_bit_and_validates_without_it(tmp_path):
    def words(folder, steps, *more):
        own = ["--checkpoint.enable", "--lr_scheduler.total_steps=4", f"--training.steps={steps}"]
        return ["train", *job(tmp_path / folder, *DROPOUT, *own, *more, family="llama3")]

    validation = ["--validation.enable", "--training.holdout=0.2", "--validation.seq_len=16"]
    validation += ["--validation.steps=1", "--validation.freq=2"]
    for folder, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
        succeed(words(folder, steps, *validation, *recompute("op")), ranks=2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 4)
    succeed(words("frozen", 2, *validation, "--optimizer.lr=0"))
    (first,), (second,) = history(tmp_path / "frozen", ["validation_loss"])
    assert first == second


def test_eval_and_generate_need_no_more_code(tmp_path):
    run = tmp_path / "run"
    train(run, *HYBRID, "--checkpoint.enable", "--optimizer.lr=0.02", family="llama3")
    (tmp_path / "short.txt").write_text("12 squared")
    said = command("eval", run, tmp_path / "short.txt", "--json")
    model, ids = load_model(run), torch.tensor([[*b"12 squared", 256]])
    expected = torch.nn.functional.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:])
    assert json.loads(said.out)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    text = [5, 6, 7]
    generated = list(Generator(model, 9).tokens(text, 6, Sampling(0), 272))
    for _ in range(6):
        text = [*text, int(model(torch.tensor([text]))[0, -1].argmax())]
    assert generated == text[3:]


def test_a_buffer_that_is_not_saved_is_loaded_as_training_drew_it(tmp_path):
    words = saving(tmp_path / "run", MODEL_PARTS, "--model.args.norm=random", "--debug.seed=5")
    succeed(words)
    with one_rank():
        trained = make_state(load_config(None, words[1:])).model
    assert torch.equal(load_model(tmp_path / "run").norm.scale, trained.norm.scale)


def test_a_parts_settings_belong_to_the_model(tmp_path):
    words = [MODEL_PARTS, SHALLOW, "--model.args.feed_forwards=mlp", "--model.args.hidden_dim=48"]
    succeed(saving(tmp_path / "run", *words, "--mlp.dropout=0.25", steps=2))
    assert load_model(tmp_path / "run").blocks[0].ffn.dropout.p == 0.25
    said = command(*saving(tmp_path / "run", *words, "--mlp.dropout=0.5"))
    assert said.status == 2 and "is of another model" in said.err and "0.25" in said.err


def test_an_export_that_would_lose_a_part_is_refused(tmp_path):
    succeed(saving(tmp_path / "run", MODEL_PARTS, SHALLOW, "--model.args.router=softplus", steps=1))
    said = command("export", tmp_path / "run", tmp_path / "out")
    assert said.status == 2 and "router" in said.err
