"""A machine that has cards computes on its CPU only on request."""

import pytest
import torch

from tests.support.runs import command, job
from titanlite.errors import UserError
from titanlite.ops.devices import use_gpu
from titanlite.tools import torchrun


@pytest.fixture(autouse=True)
def unusable_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("cuda", "remedy"), [(None, "a CUDA build"), ("13.0", "Update the driver")]
)
def test_the_error_names_the_cause(cuda, remedy, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=remedy):
        use_gpu()


def test_every_command_that_computes_refuses_until_the_cards_are_hidden(tmp_path, monkeypatch):
    run, words = tmp_path / "run", job(tmp_path / "run", "--checkpoint.enable")
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert command("train", *words).status == 0
    text = tmp_path / "text.txt"
    for line in (
        ["train", *words],
        ["eval", run, text],
        ["generate", run, "--prompt=a"],
        ["doctor"],
    ):
        said = command(*line)
        assert said.status == 2 and 'CUDA_VISIBLE_DEVICES=""' in said.err, line
    assert torchrun.main(words) == 2
    assert command("train", *words, "--comm.mode=fake_backend", "--compile.no-enable").status == 0
