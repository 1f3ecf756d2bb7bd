import shutil

import pytest
import torch

from tests.support.hugging_face import exported, from_folder
from tests.support.runs import command, train
from tests.support.saves import saving, succeed, tensors
from titanlite import load_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average") / "run"
    succeed(saving(folder, "--model.args.mtp_layers=1", steps=6), ranks=2)
    return folder


def test_the_result_is_the_mean_and_serves_as_a_model(run, tmp_path):
    said = command("average", *run.glob("checkpoint/step-*"), "--out", tmp_path / "mean")
    assert said.status == 0 and not said.err
    each = [tensors(run, step) for step in (2, 4, 6)]
    for name, tensor in load_model(tmp_path / "mean").state_dict().items():
        expected = sum(one[f"model.{name}"].double() for one in each) / 3
        assert torch.equal(tensor, expected.float()), name
    assert command("generate", tmp_path / "mean", "--prompt=a", "--max-new-tokens=2").status == 0
    start = f"--checkpoint.initial_load_path={tmp_path / 'mean'}", "--model.args.mtp_layers=1"
    assert "Starting from the weights" in train(tmp_path / "next", *start).out


def test_exports_average_too_and_another_model_is_refused(run, tmp_path):
    train(tmp_path / "llama", "--checkpoint.enable", "--checkpoint.interval=2", family="llama3")
    steps = [tmp_path / f"llama/checkpoint/step-{n}" for n in (2, 3)]
    folders = [exported(step, tmp_path / step.name) for step in steps]
    assert command("average", *folders, "--out", tmp_path / "mean").status == 0
    a, b, mean = (
        from_folder(f).state_dict()
        for f in (*folders, exported(tmp_path / "mean", tmp_path / "hf"))
    )
    torch.testing.assert_close(dict(mean), {name: (a[name] + b[name]) / 2 for name in a})

    said = command("average", run, steps[0], "--out", tmp_path / "mixed")
    assert said.status and "are different models" in said.err and not (tmp_path / "mixed").exists()
    assert "already exists" in command("average", *steps, "--out", tmp_path / "mean").err


def test_a_glob_does_not_take_in_what_a_run_has_set_aside(run, tmp_path):
    folder = shutil.copytree(run / "checkpoint", tmp_path / "checkpoint")
    (folder / "step-6").rename(folder / "step-6.superseded")
    said = command("average", *folder.glob("step-*"), "--out", tmp_path / "mean")
    assert "the mean of 2 model(s)" in said.out and "step-6.superseded" in said.err
