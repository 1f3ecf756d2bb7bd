"""Each source's loss, layers.jsonl, spikes, and what a skipped step says."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

from tests.support import layouts
from tests.support.hugging_face import exported, from_folder
from tests.support.jobs import FAMILIES, metrics, observe
from tests.support.runs import TEXT, command, job, train
from tests.support.saves import assert_same_run, saving, succeed, tensors
from titanlite.metrics import spikes, weight_norms
from titanlite.nn.block import Block
from titanlite.train.state import build_state

EVERY_STEP = "--metrics.layer_stats_freq=1"
slow = pytest.mark.slow


def layer_lines(run):
    return [json.loads(line) for line in (run / "layers.jsonl").read_text().splitlines()]


def rows_of(run, step):
    said = command("rows", run, f"--step={step}", "--json")
    return [json.loads(line) for line in said.out.splitlines()]


def two_sources(folder):
    (folder / "other.txt").write_text(TEXT.upper())
    listed = f"{{name='lower',dataset_path='{folder}/text.txt',weight=3}},"
    listed += f"{{name='upper',dataset_path='{folder}/other.txt'}}"
    return "--training.dataset_path=None", f"--training.sources=[{listed}]"


def norm(parts):
    return math.hypot(*(each.norm().item() for each in parts))


def test_a_steps_record_has_what_transformers_computes_on_its_rows(tmp_path):
    run, more = tmp_path / "run", ("--checkpoint.enable", "--checkpoint.interval=1", EVERY_STEP)
    more += "--training.local_batch_size=2", "--optimizer.lr=0.05", "--model.args.n_layers=2"
    train(run, *more, *two_sources(tmp_path), family="llama3")
    rows, line = rows_of(run, 3), layer_lines(run)[2]
    model = from_folder(exported(run / "checkpoint/step-2", tmp_path / "hf")).train()
    results, logits_of = [], []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, out: results.append(out.detach()))
    ids = torch.tensor([row["tokens"] for row in rows])
    rotate = modeling_llama.apply_rotary_pos_emb

    def rotated(*args, **kwargs):
        q, k = rotate(*args, **kwargs)
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        logits_of.append((q @ keys.mT).detach() / math.sqrt(q.shape[-1]))
        return q, k

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rotated):
        logits = model(ids[:, :-1]).logits
    losses = F.cross_entropy(logits.mT, ids[:, 1:], reduction="none").mean(1)
    losses.mean().backward()

    assert line["row_losses"] == pytest.approx(losses.tolist(), rel=1e-4)
    sources = torch.tensor([row["source"] for row in rows])
    by_source = {"lower": losses[sources == 0].mean(), "upper": losses[sources == 1].mean()}
    assert metrics(run)[2]["source_loss"] == pytest.approx(
        {k: v.item() for k, v in by_source.items()}
    )
    assert line["layers"]["output"]["logit_peak"] == pytest.approx(logits.max().item(), rel=1e-4)
    before, after = tensors(run, 2), tensors(run, 3)
    for layer in range(2):
        names = [name for name in after if name.startswith(f"model.layers.{layer}.")]
        future = torch.ones(16, 16).triu(1).bool()
        assert line["layers"][str(layer)] == pytest.approx(
            {
                "grad_norm": norm(p.grad for p in model.model.layers[layer].parameters()),
                "weight_norm": norm(after[name] for name in names),
                "update_norm": norm(after[name] - before[name] for name in names),
                "residual_rms": results[layer].square().mean().sqrt().item(),
                "attention_peak": logits_of[layer]
                .masked_fill(future, -math.inf)
                .logsumexp(-1)
                .max()
                .item(),
            },
            rel=1e-4,
        )


@pytest.mark.parametrize(
    ("family", "more"),
    [
        *((family, "") for family in FAMILIES),
        (
            "llama3",
            "--activation_checkpoint.mode=selective --activation_checkpoint.selective_ac_option=op",
        ),
        pytest.param("gpt_oss", "--compile.enable --model.args.n_layers=1", marks=slow),
    ],
)
def test_the_statistics_change_no_bit(family, more, tmp_path):
    for name, freq in ("off", 0), ("on", 1):
        words = "--checkpoint.enable", f"--metrics.layer_stats_freq={freq}", *more.split()
        train(tmp_path / name, *words, family=family)
    assert_same_run(tmp_path / "on", tmp_path / "off", 3)
    assert not (tmp_path / "off/layers.jsonl").exists()


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("gpt_oss", 2, "losses expert"),
        ("deepseek_v3", 2, "losses pipeline tied"),
        pytest.param("llama3", 4, "tensor context", marks=slow),
        pytest.param("qwen3", 4, "replicate tensor full", marks=slow),
        pytest.param("llama3", 2, "deep pipeline interleaved rounds", marks=slow),
    ],
)
def test_every_layout_measures_what_one_process_does(family, ranks, names):
    of_model = " ".join(name for name in names.split() if name in layouts.MODELS)
    ours = observe(ranks, [*layouts.words(family, names), EVERY_STEP], 2).reports[1]
    theirs = observe(1, [*layouts.words(family, of_model), EVERY_STEP], 2).reports[1]
    for field in ("row_losses", "residual_squares", "peaks", "weight_squares"):
        expected = getattr(theirs, field)
        assert np.isfinite(expected).all() and expected.any()
        np.testing.assert_allclose(getattr(ours, field), expected, 5e-3, 1e-9, err_msg=field)


def test_a_large_models_update_is_estimated_from_a_sample(tmp_path):
    train(tmp_path / "exact", EVERY_STEP, "--model.args.dim=128")
    with mock.patch.object(weight_norms, "COPIED_ELEMENTS", 10_000):
        train(tmp_path / "sampled", EVERY_STEP, "--model.args.dim=128")
    exact, sampled = (layer_lines(tmp_path / run)[1]["layers"]["1"] for run in ("exact", "sampled"))
    assert sampled["weight_norm"] == exact["weight_norm"]
    assert 0 < abs(sampled["update_norm"] / exact["update_norm"] - 1) < 0.03


def test_a_spike_is_a_loss_far_above_its_noise_or_a_norm_three_times_the_usual():
    values = np.stack([2 + 0.1 * (np.arange(200) % 3 - 1), np.ones(200)], 1)
    # The median deviation is 0.1, so the loss may rise by 5 x 1.4826 x 0.1.
    values[[5, 60, 70], 0] = 9, 2.73, 2.75
    values[[120, 130], 1] = 2.9, 3.1
    assert np.flatnonzero(spikes.spikes_of_phase(values)).tolist() == [70, 130]


def test_a_spike_is_recorded_with_its_layer_and_alike_across_resumes(tmp_path):
    more = "--metrics.layer_stats_freq=8", "--checkpoint.interval=100"
    said = succeed(saving(tmp_path / "unbroken", *more, steps=16), scales={14: 1000})
    lines = layer_lines(tmp_path / "unbroken")
    assert [(x["step"], x["why"]) for x in lines] == [
        (8, "interval"),
        (14, "spike"),
        (16, "interval"),
    ]
    assert "Step 14 looks like a spike. The grad_norm of the output layer is" in said.err
    assert [x["step"] for x in metrics(tmp_path / "unbroken") if x.get("spike")] == [14]
    words = saving(tmp_path / "run", *more, steps=16)
    succeed(words, stop_in=8)
    succeed(words, stop_in=6, scales={6: 1000})
    succeed(words)
    assert layer_lines(tmp_path / "run") == lines


def test_a_skipped_step_names_the_layer_where_forward_went_wrong_and_its_row(tmp_path):
    forward, calls = Block.forward, iter(range(100))

    def spoiled(block, x, context):
        out = forward(block, x, context)
        if next(calls) == 3 + 1:  # The second of three layers, in step 2.
            out = out * torch.tensor([1.0] * 5 + [math.inf] + [1.0] * 2)[:, None, None]
        return out

    with mock.patch.object(Block, "forward", spoiled):
        said = train(tmp_path / "run", "--model.args.n_layers=3", family="llama3")
    (line,) = layer_lines(tmp_path / "run")
    assert (line["step"], line["why"], line["stood_out"]["layer"]) == (2, "skipped", "1")
    assert line["not_finite"] == {"parameter": "layers.1.attention_norm.weight", "part": "gradient"}
    assert (line["worst_rows"][0]["row"], line["worst_rows"][0]["loss"]) == (8 + 5, None)
    assert line["layers"]["0"]["update_norm"] == 0
    assert "not finite is that of layer 1" in said.err and "highest loss are 13 of" in said.err


def test_a_skipped_step_names_a_gradient_or_a_weight_that_is_not_finite(tmp_path):
    said = succeed(["train", *job(tmp_path / "a")], ranks=2, scales={2: math.nan}, culprit=1)
    assert "The first parameter is norm.weight, by its gradient" in said.err

    def spoiled(*arguments):
        state = build_state(*arguments)
        state.model.blocks[1].attention.wk.weight.data[0, 0] = math.nan
        return state

    with mock.patch("titanlite.train.start.build_state", spoiled):
        said = train(tmp_path / "b")
    assert "The first parameter is layers.1.attention.wk.weight, by its value" in said.err
