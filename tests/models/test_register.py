"""The Mixtral example of docs/models.md, run as it is written there."""

import re
from pathlib import Path
from unittest import mock

import peft
import pytest

from tests.support.hugging_face import (
    assert_same_logits,
    assert_same_model,
    exported,
    from_folder,
    random_model,
)
from tests.support.jobs import metrics
from tests.support.runs import command, job, train
from titanlite import load_model, register_family
from titanlite.checkpoint import store
from titanlite.checkpoint.weights import Checkpoint
from titanlite.errors import UserError
from titanlite.models import FAMILIES, mixtral

MANUAL = Path(__file__).parents[2] / "docs/models.md"
DENSE = {"tiny": {"vocab_size": 272, "dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48}}


@pytest.fixture(autouse=True)
def forget_families():
    with mock.patch.dict(FAMILIES):
        yield


def manuals_example():
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    return next(block for block in blocks if "register_family" in block)


def test_a_family_from_outside_trains_resumes_and_exports(tmp_path):
    exec(manuals_example(), {})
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

    FAMILIES["mixtral"] = mixtral.FAMILY
    assert_same_model(run, theirs)  # A checkpoint records its shape, so it loads unregistered.
    assert (
        command("average", run, run / "checkpoint/step-2", "--out", tmp_path / "mean").status == 0
    )
    for refused in (
        ("export", run, tmp_path / "again"),
        ("export", tmp_path / "mean", tmp_path / "again"),
        ("replay", run, "--steps=1-2"),
        ("train", *job(run, *words, family="qwen3")),
    ):
        said = command(*refused)
        assert said.status == 2 and "register_family" in said.err and "built-in" in said.err
    again = command(
        "train",
        run / "config.toml",
        f"--job.dump_folder={tmp_path / 'rerun'}",
        "--checkpoint.load_step=-1",
    )
    assert again.status == 0 and "This job uses the built-in mixtral" in again.err


def test_a_first_release_checkpoint_does_not_take_the_built_in_of_its_name():
    path = next(Path(__file__).parents[1].glob("fixtures/**/step-*/state.json")).parent
    state = store.read_state(path)
    assert Checkpoint(path).family.name == state["family"]
    with (
        mock.patch.object(store, "read_state", lambda _: state | {"family": "olmoe"}),
        pytest.raises(UserError, match="built-in olmoe"),
    ):
        _ = Checkpoint(path).family


def test_a_registered_model_type_wins_and_its_adapters_keep_its_rules(tmp_path):
    (theirs := random_model("mixtral")).save_pretrained(base := tmp_path / "base")
    exec(manuals_example().replace('"mixtral",\n    {', '"mine",\n    {'), {})
    start = f"--model.flavor={base}", f"--checkpoint.initial_load_path={base}", "--lora.rank=2"
    words = [
        w
        for w in job(tmp_path / "run", *start, "--checkpoint.enable", "--optimizer.lr=0.05")
        if ".args." not in w
    ]
    said = command("train", *(word for word in words if "model.name" not in word))
    assert said.status == 0 and "Model: mine " in said.out

    adapter = exported(tmp_path / "run", tmp_path / "adapter", "--adapter")
    adapted = peft.PeftModel.from_pretrained(from_folder(base), adapter)
    assert_same_logits(load_model(tmp_path / "run"), adapted)

    del FAMILIES["mine"]
    assert_same_model(base, theirs)
    said = command("export", tmp_path / "run", tmp_path / "hf")
    assert said.status == 2 and "family 'mine'. Register it" in said.err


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
