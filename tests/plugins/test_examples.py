"""The four plug-ins in examples/."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.jobs import (
    assert_same_training,
    flags,
    make_state,
    metrics,
    observe,
    random_batch,
    relative_gap,
)
from tests.support.layouts import options
from tests.support.models import one_rank, randomize
from tests.support.plugins import ROOT, example
from tests.support.runs import command, job
from tests.support.saves import assert_same_run, saving, succeed, tensors
from titanlite import load_config, load_model
from titanlite.models import resolve
from titanlite.nn.decoder import Decoder
from titanlite.tools.generate import Generator, Sampling
from titanlite.train.passes import forward_backward
from titanlite.train.step import train_step

SHALLOW = "--model.args.n_layers=2"
EXAMPLES = {
    name: [example(name), word, SHALLOW]
    for name, word in {
        "gated_attention": "--model.args.mixers=gated",
        "lion": "--optimizer.name=lion",
        "centred_logits": "--training.extra_losses=centred_logits",
        "weight_average": "--training.callbacks=weight_average",
    }.items()
}
GATED = EXAMPLES["gated_attention"]


def test_each_example_is_tested_here_and_is_under_60_lines():
    lengths = {f.stem: len(f.read_text().splitlines()) for f in ROOT.glob("examples/*.py")}
    assert lengths.keys() == EXAMPLES.keys()
    assert max(lengths.values()) < 60


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_resumes_bit_for_bit_on_two_ranks(name, tmp_path):
    words = [*EXAMPLES[name], *options("expert")]
    for folder, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
        said = succeed(saving(tmp_path / folder, *words, steps=steps), ranks=2)
    assert "Resuming from" in said.out
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 4)


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("gated_attention", 4, "tensor context op"),
        ("centred_logits", 4, "pipeline tensor rounds"),
        pytest.param("gated_attention", 2, "compile second", marks=pytest.mark.slow),
    ],
)
def test_an_example_trains_on_other_layouts_as_in_one_process(name, ranks, layout):
    words = flags("gpt_oss", *EXAMPLES[name])
    actual, expected = observe(ranks, [*words, *options(layout)], 2), observe(1, words, 2)
    assert_same_training(actual, expected)
    assert actual.reports[0].named == pytest.approx(expected.reports[0].named, rel=1e-4)


def test_gated_attention_with_its_gates_half_open_is_half_of_attention():
    plain, gated = (
        randomize(Decoder(resolve(load_config(None, flags("llama3", *more)))[1]), seed=0)
        for more in ([SHALLOW], GATED)
    )
    gated.load_state_dict(plain.state_dict(), strict=False)
    tokens = torch.arange(12)[None]
    for block in gated.blocks.values():
        block.attention.wo.weight.data *= 2
    assert relative_gap(gated(tokens), plain(tokens)) > 1e-2
    for block in gated.blocks.values():
        block.attention.wg.weight.data.zero_()
    assert_close(gated(tokens), plain(tokens))


def test_gated_attention_generates_from_its_cache_what_it_would_from_the_whole_text(tmp_path):
    succeed(saving(tmp_path / "run", *GATED, "--optimizer.lr=0.02", steps=2))
    model, text = load_model(tmp_path / "run"), [5, 6, 7]
    generator = Generator(model, 9)
    generated = list(generator.tokens(text, 6, Sampling(0), 272))
    for _ in range(6):
        text = [*text, int(model(torch.tensor([text]))[0, -1].argmax())]
    assert generator.cache and generated == text[3:]


def test_lion_follows_the_papers_update():
    config = load_config(None, flags("llama3", *EXAMPLES["lion"], "--training.max_norm=1e9"))
    with one_rank():
        state = make_state(config)
        weights = dict(state.model.named_parameters())
        expected = {name: weight.detach().clone() for name, weight in weights.items()}
        momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        for step in (1, 2, 3):
            batch = random_batch(config, state.world, step)
            forward_backward(state, batch, {})
            for name, weight in weights.items():
                decay = 0.0 if "norm" in name else 0.1
                direction = (0.9 * momenta[name] + 0.1 * weight.grad).sign()
                expected[name] -= 0.01 * (direction + decay * expected[name])
                momenta[name] = 0.99 * momenta[name] + 0.01 * weight.grad
            state.optimizer.zero_grad()
            train_step(state, batch, 0.01, {})
    assert_close(state.model.state_dict(), expected)


def test_the_extra_loss_has_autograds_gradient_and_is_logged_with_its_metric():
    words = [
        *EXAMPLES["centred_logits"],
        "--centred_logits.coeff=3",
        "--training.local_batch_size=2",
    ]
    config = load_config(None, flags("llama3", *words))
    with one_rank():
        state = make_state(config)
        batch = random_batch(config, state.world, 1)
        stats = forward_backward(state, batch, {}).read()
    logits = state.model(torch.cat([part.tokens for part in batch.microbatches]))
    loss = F.cross_entropy(logits.mT, torch.cat([part.labels for part in batch.microbatches]))
    penalty = logits.mean(-1).square().mean()
    weights = list(state.model.parameters())
    expected = torch.autograd.grad(loss + 3 * penalty, weights)
    assert max(relative_gap(w.grad, g) for w, g in zip(weights, expected, strict=True)) < 1e-5
    assert stats.loss == pytest.approx(loss.item(), rel=1e-6)
    logged = {"centred_logits_loss": penalty.item(), "mean_logit": logits.mean().item()}
    assert stats.named == pytest.approx(logged, rel=1e-4)


def test_the_average_is_that_of_the_saved_weights_on_any_layout(tmp_path):
    run, words = tmp_path / "run", [*EXAMPLES["weight_average"], "--weight_average.decay=0.6"]
    succeed(saving(run, *words, "--checkpoint.interval=1", *options("pipeline"), steps=2), ranks=2)
    succeed(saving(run, *words, "--checkpoint.interval=1", steps=3))
    assert [line["average_decay"] for line in metrics(run)] == [0, 0.5, 0.6]
    first, second, third = (tensors(run, step) for step in (1, 2, 3))
    names = [name for name, _ in load_model(run).named_parameters()]
    average = {f"callbacks.weight_average.average.{n}": third[f"model.{n}"] * 0 for n in names}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(average, checkpoint_id=run / "checkpoint/step-3")
    for name, actual in zip(names, average.values(), strict=True):
        key = f"model.{name}"
        assert_close(actual, 0.3 * first[key] + 0.3 * second[key] + 0.4 * third[key])


def planned(tmp_path, *more):
    words = job(tmp_path / "run", "--compile.no-enable", *more, family="llama3")
    said = command("plan", *words, "--gpus=2", "--json")
    assert said.status == 0, said.err
    return json.loads(said.out)


def test_a_plan_counts_each_examples_weights_and_state(tmp_path):
    plain = planned(tmp_path, SHALLOW)
    copy, moments = 4 * plain["parameters"], plain["memory"]["optimizer"]
    assert (plain["checkpoint_bytes"], moments) == (3 * copy, copy)
    for name, copies in (("lion", 1), ("weight_average", 3), ("centred_logits", 2)):
        plan = planned(tmp_path, *EXAMPLES[name])
        assert plan["memory"]["optimizer"] == copies * copy // 2
        assert plan["checkpoint_bytes"] == (1 + copies) * copy
    gates, gated = 2 * 32 * 32, planned(tmp_path, *GATED)
    assert gated["parameters"] == plain["parameters"] + gates
    assert gated["flops_per_step"] == plain["flops_per_step"] + 6 * gates * 4 * 16
