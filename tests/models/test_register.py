"""The Mixtral example of docs/models.md, run as it is written there."""

import re
from pathlib import Path
from unittest import mock

import pytest

from tests.support.hugging_face import assert_same_model, exported, from_folder
from tests.support.jobs import metrics
from tests.support.runs import command, train
from titanlite import register_family
from titanlite.errors import UserError
from titanlite.models import FAMILIES

MANUAL = Path(__file__).parents[2] / "docs/models.md"
DENSE = {"tiny": {"vocab_size": 272, "dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48}}


@pytest.fixture(autouse=True)
def forget_families():
    with mock.patch.dict(FAMILIES):
        yield


def test_a_family_from_outside_trains_resumes_and_exports(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(next(block for block in blocks if "register_family" in block), {})
    words = "--model.name=mixtral", "--checkpoint.enable", "--checkpoint.interval=2"
    run = tmp_path / "run"
    train(run, *words, "--optimizer.lr=0.05", family="qwen3")
    unbroken = [line["loss"] for line in metrics(run)]
    said = train(run, *words, "--optimizer.lr=0.05", "--checkpoint.load_step=2", family="qwen3")
    assert "Resuming from" in said.out
    assert [line["loss"] for line in metrics(run)] == unbroken

    theirs = from_folder(exported(run, tmp_path / "hf"))
    assert type(theirs).__name__ == "MixtralForCausalLM"
    assert_same_model(run, theirs)
    theirs.save_pretrained(tmp_path / "back")
    assert_same_model(tmp_path / "back", theirs)

    del FAMILIES["mixtral"]
    assert_same_model(run, theirs)  # A checkpoint records its shape, so it loads unregistered.
    said = command("export", run, tmp_path / "again")
    assert said.status == 2 and "register_family" in said.err


def test_a_family_with_no_class_trains_but_does_not_export(tmp_path):
    register_family("Mine", DENSE)
    train(tmp_path / "run", "--model.name=mine", "--checkpoint.enable", family="llama3")
    said = command("export", tmp_path / "run", tmp_path / "hf")
    assert said.status == 2 and "mine has no Hugging Face class" in said.err


@pytest.mark.parametrize(
    ("name", "flavors", "options", "named"),
    [
        ("Llama3", DENSE, {}, "already a family"),
        ("mine", {"tiny": DENSE["tiny"] | {"n_heads": 5}}, {}, "mine tiny.*n_heads = 5"),
        ("mine", DENSE, {"model_type": "mistral"}, "needs from_hf and to_hf"),
        ("mine", DENSE, {"model_type": "llama", "from_hf": id, "to_hf": id}, "belongs to llama3"),
    ],
)
def test_a_bad_registration_is_refused(name, flavors, options, named):
    with pytest.raises(UserError, match=named):
        register_family(name, flavors, **options)
    assert "mine" not in FAMILIES
