"""A real model, by its Hub name, against transformers."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.hugging_face import from_folder
from tests.support.jobs import metrics
from tests.support.runs import command

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The river rises in the hills to the north, and reaches the sea after 200 kilometres."


@pytest.fixture(scope="module")
def reference():
    """transformers' loss on TEXT as one document, and its greedy continuation of TEXT."""
    model, tokenizer = from_folder(NAME), AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor([[*tokenizer.encode(TEXT), tokenizer.eos_token_id]])
    with torch.no_grad():
        loss = model(ids, labels=ids).loss.item()
    more = model.generate(ids[:, :-1], max_new_tokens=12, do_sample=False)[0, ids.shape[1] - 1 :]
    return loss, tokenizer.decode(more)


@pytest.mark.slow
def test_smollm_gives_transformers_loss_and_greedy_text(tmp_path, reference):
    (tmp_path / "text.txt").write_text(TEXT)
    result = json.loads(
        command("eval", NAME, tmp_path / "text.txt", "--json", "--dtype=float32").out
    )
    assert result["loss"] == pytest.approx(reference[0], abs=1e-4)
    options = "--temperature=0", "--max-new-tokens=12", "--dtype=float32"
    assert command("generate", NAME, "--prompt", TEXT, *options).out == reference[1] + "\n"


@pytest.mark.slow
def test_smollm_trains_on_from_its_weights(tmp_path):
    (tmp_path / "text.txt").write_text(f"{TEXT} " * 8)
    keys = {
        "job.dump_folder": tmp_path / "run",
        "model.name": "llama3",
        "model.flavor": NAME,
        "model.hf_assets_path": NAME,
        "checkpoint.initial_load_path": NAME,
        "checkpoint.load_only": True,
        "training.dataset_path": tmp_path / "text.txt",
        "training.holdout": 0,
        "training.seq_len": 32,
        "training.local_batch_size": 1,
        "training.steps": 2,
        "optimizer.lr": 1e-4,
        "lr_scheduler.warmup_steps": 0,
        "validation.enable": False,
        "metrics.enable_tensorboard": False,
    }
    said = command("train", *(f"--{key}={value}" for key, value in keys.items()))
    assert said.status == 0, said.err
    first, second = (line["loss"] for line in metrics(tmp_path / "run"))
    assert second < first < 5  # A fresh model starts near ln 49152 = 10.8.
