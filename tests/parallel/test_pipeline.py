"""What must cross a pipeline's stages, and where the stages are cut."""

import itertools
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.jobs import make_state, metrics, observe, random_batch, relative_gap, whole
from tests.support.layouts import P, fill_zeros, options, words
from tests.support.ranks import on_ranks
from tests.support.runs import command, job
from tests.support.saves import succeed, tensors
from titanlite import load_config
from titanlite.models import resolve
from titanlite.nn.cost import cost
from titanlite.parallel.pipeline import FLOPS_PER_BYTE, balance
from titanlite.train.step import train_step


def shape_of(family, flavor, layers):
    model = [f"--model.name={family}", f"--model.flavor={flavor}"]
    return resolve(load_config(None, [*model, f"--model.args.n_layers={layers}"]))[1]


@pytest.mark.parametrize("tokens", [64, 8192])
@pytest.mark.parametrize(
    ("family", "flavor"), [("llama3", "8B"), ("gpt_oss", "20b"), ("deepseek_v3", "16B")]
)
def test_no_other_cut_has_a_cheaper_costliest_stage(family, flavor, tokens):
    costs = cost(shape_of(family, flavor, 12), 8192)
    embedding = 4 * costs.embedding_parameters * FLOPS_PER_BYTE // tokens
    layers, loss = costs.layer_flops, costs.output_flops

    def costliest(ends):
        return max(
            sum(layers[a:b]) + embedding * (a == 0) + loss * (b == 12)
            for a, b in itertools.pairwise([0, *ends])
        )

    for stages in (1, 2, 3, 5, 12):
        cuts = balance(costs, tokens, stages)
        assert [layer for cut in cuts for layer in cut] == list(range(12))
        assert len(cuts) == stages and all(cuts)
        others = itertools.combinations(range(1, 12), stages - 1)
        best = min(costliest([*ends, 12]) for ends in others)
        assert costliest([cut.stop for cut in cuts]) == best


def test_the_loss_and_the_embedding_take_layers_from_their_stages():
    # A layer has 218M weights and, at this length, little attention. The output has 525M: 2.4
    # layers. For 128 tokens, writing the embedding's gradient takes as long as 3.7.
    costs = cost(shape_of("llama3", "8B", 30), 128)
    assert [len(cut) for cut in balance(costs, 2**20, 4)] == [8, 8, 8, 6]
    assert [len(cut) for cut in balance(costs, 128, 4)] == [5, 9, 9, 7]


def test_an_overflow_on_one_stage_replays_the_step_on_all():
    both = [*words("deepseek_v3", "pipeline expert"), "--model.args.n_layers=2"]  # 0 is dense.
    replayed = observe(4, [*both, f"{P}expert_capacity_factor=0.5"], 2, fill_zeros)
    assert [report.replayed for report in replayed.reports] == [True, False]
    exact = observe(4, both + options("exact"), 2, fill_zeros)
    assert replayed.losses == exact.losses
    for ours, theirs in zip(replayed.reports, exact.reports, strict=True):
        assert np.array_equal(ours.checksums, theirs.checksums)
        assert np.array_equal(ours.expert_load, theirs.expert_load)


def train_on(names, steps):
    """In a step numbered 0, the first stage gives NaN, which fills every buffer between stages."""
    config = load_config(None, words("gpt_oss", names))
    state, skipped = make_state(config), []
    if 0 in state.model.blocks:
        state.model.blocks[0].ffn_norm.register_forward_hook(
            lambda _, args, out: out * math.nan if step == 0 else out
        )
    for step in steps:
        report = train_step(state, random_batch(config, state.world, step), 1e-3, {})
        skipped.append(bool(report.skipped))
    return skipped, {name: whole(tensor) for name, tensor in state.model.state_dict().items()}


@pytest.mark.parametrize("names", ["pipeline tied", "pipeline tied interleaved deep"])
def test_a_skipped_step_leaves_no_trace_on_any_stage(names):
    poisoned, clean = (on_ranks(2, train_on, names, steps) for steps in ([1, 0, 2], [1, 2]))
    for (skipped, ours), (_, theirs) in zip(poisoned, clean, strict=True):
        assert skipped == [False, True, False]
        assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
    first, last = (weights["tok_embeddings.weight"] for _, weights in poisoned)
    assert torch.equal(first, last)


@pytest.mark.slow
def test_a_run_validates_resumes_and_exports_through_changing_layouts(tmp_path):
    (tmp_path / "held.txt").write_text("Some rows of held-out text, of which the last is short.")
    more = ["--model.args.mask_documents=true", "--training.global_batch_size=4"]
    more += ["--validation.enable", f"--validation.dataset_path={tmp_path}/held.txt"]
    more += ["--validation.seq_len=12", "--validation.local_batch_size=2", "--validation.freq=1"]
    more += options("deep tied")
    more += ["--checkpoint.enable", "--checkpoint.interval=2", "--checkpoint.keep_latest_k=0"]
    more += ["--lr_scheduler.total_steps=12", "--moe.bias_update_rate=0.01"]

    def train(folder, ranks, names, steps):
        own = [*more, *options(names), f"--training.steps={steps}"]
        succeed(["train", *job(folder, *own, family="deepseek_v3")], ranks)

    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    train(unbroken, 1, "", 7)
    train(run, 4, "pipeline interleaved tensor", 2)
    train(run, 4, "tensor context expert", 4)
    train(run, 1, "", 5)
    train(run, 4, "pipeline expert", 7)

    for key in ("loss", "grad_norm", "validation_loss", "validation_bits_per_byte"):
        ours, theirs = ([m[key] for m in metrics(each) if key in m] for each in (run, unbroken))
        assert len(theirs) == 7 and ours == pytest.approx(theirs, rel=1e-5), key
    for step in (2, 4, 7):
        ours, theirs = tensors(run, step), tensors(unbroken, step)
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            assert relative_gap(ours[name], tensor) < 1e-4, (step, name)
        for layer in (1, 2, 3):
            bias = f"model.layers.{layer}.moe.router.expert_bias"
            assert torch.equal(ours[bias], theirs[bias])
            assert theirs[bias].any() or step % 2 == 0  # Two moves can cancel.

    def exported(folder):
        out = tmp_path / f"{folder.name}-hf"
        said = command("export", folder / "checkpoint/step-2", out, "--dtype", "float32")
        assert said.status == 0, said.err
        return {k: v for file in out.glob("*.safetensors") for k, v in load_file(file).items()}

    ours, theirs = exported(run), exported(unbroken)
    assert theirs and ours.keys() == theirs.keys()
    assert all(relative_gap(ours[name], tensor) < 1e-4 for name, tensor in theirs.items())


@pytest.mark.slow
def test_adapters_train_on_a_loaded_base_as_in_one_process(tmp_path):
    succeed(["train", *job(tmp_path / "base", "--checkpoint.enable", "--training.steps=1")])
    more = [f"--checkpoint.initial_load_path={tmp_path}/base/checkpoint/step-1", *options("lora")]
    more += ["--checkpoint.enable", "--training.steps=2", "--training.global_batch_size=2"]
    succeed(["train", *job(tmp_path / "alone", *more)])
    succeed(["train", *job(tmp_path / "run", *more, *options("pipeline tensor"))], 4)
    ours, theirs = tensors(tmp_path / "run", 2), tensors(tmp_path / "alone", 2)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert relative_gap(ours[name], tensor) < 1e-4, name
