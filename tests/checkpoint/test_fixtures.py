"""Files of format version 1, which every later version must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch

import titanlite
from tests.data.corpora import opened_ids
from tests.support.saves import history, succeed
from titanlite.data import manifest

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def test_the_shards_hold_their_text():
    manifest.verify(FIXTURES / "shards")
    assert opened_ids(FIXTURES / "shards") == [*(FIXTURES / "text.txt").read_bytes(), 256]


def test_the_checkpoint_gives_its_recorded_logits():
    model = titanlite.load_model(FIXTURES / "checkpoint/step-3")
    logits = model(torch.tensor([EXPECTED["tokens"]]))[0, -1]
    torch.testing.assert_close(logits, torch.tensor(EXPECTED["last_logits"]), rtol=1e-4, atol=1e-5)


def test_the_checkpoint_resumes_on_the_shards_with_the_recorded_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "run"))
    succeed(["train", "checkpoint/step-3/config.toml", "--training.steps=6"])
    np.testing.assert_allclose(history(Path(), ["step", "loss"]), EXPECTED["losses"], rtol=1e-4)
    assert 'input_format = "by_name"' in Path("checkpoint/step-6/config.toml").read_text()


def test_adapters_resume_on_a_token_file_with_the_unbroken_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES.with_name("v1_adapters"), tmp_path / "run"))
    shutil.copytree(FIXTURES / "checkpoint", "base")
    (np.arange(5_000_000) * 7 % 251).astype("<u2").tofile("tokens.bin")
    succeed(["train", "lora/checkpoint/step-3/config.toml", "--training.steps=6"])
    unbroken = [
        json.loads(line)["loss"] for line in Path("unbroken.jsonl").read_text().splitlines()
    ]
    np.testing.assert_allclose(np.ravel(history(Path("lora"), ["loss"])), unbroken, rtol=1e-4)
