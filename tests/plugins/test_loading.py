"""How plug-ins are found, recorded and asked for."""

import hashlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import metrics
from tests.support.plugins import ROOT, example, forgetting_plugins
from tests.support.runs import command, job
from tests.support.saves import saving, succeed
from titanlite import load_config, load_model, plugins
from titanlite.errors import UserError

FLAT = "from titanlite import extend\nextend.register_schedule('flat', lambda step, config: 1)\n"
GATED = [example("gated_attention"), "--model.args.mixers=gated", "--model.args.n_layers=1"]
GATED_FILE = str(ROOT / "examples/gated_attention.py")


@pytest.mark.parametrize(
    "words",
    [
        "--plugin flat_plugin.py",
        "--plugin=flat_plugin",
        "--job.plugins=flat_plugin.py",
        "--job.plugins=flat_plugin --plugin=./flat_plugin.py",
        "--experimental.custom_import=flat_plugin",
        "job.toml",
    ],
)
def test_a_module_or_a_file_is_imported_before_the_config_is_checked(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flat_plugin.py").write_text("\ufeff" + FLAT, newline="\r\n")
    Path("job.toml").write_text("job.plugins = ['flat_plugin.py']")
    said = command("config", *words.split(), "--lr_scheduler.name=Flat")
    assert said.status == 0, said.err
    assert 'name = "flat"' in said.out


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.py", None, "absent.py is not a .py file"),
        ("absent", None, "there is no such module"),
        ("taken.py", FLAT + FLAT, "the schedule name 'flat' is taken"),
        ("built_in.py", FLAT.replace("flat", "warmup_stable_decay"), "is taken"),
        ("wrong.py", FLAT.replace("schedule", "mixer"), "should be a subclass of Mixer"),
    ],
)
def test_a_plug_in_that_cannot_be_used_is_named(name, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if text:
        Path(name).write_text(text)
    said = command("config", "--plugin", name)
    assert said.status == 2
    assert f"the plug-in {name}: " in said.err and message in said.err


COMMANDS = "train,config,plan --gpus=1,doctor,compare a b,prepare a --out=b,export a b,eval a b"


@pytest.mark.parametrize("words", [*COMMANDS.split(","), "generate a --prompt=b"])
def test_every_command_imports_plug_ins_first_and_keeps_their_traceback(words, tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\nimport a_package_that_is_not_there\n")
    with pytest.raises(ModuleNotFoundError, match="a_package") as raised:
        command(*words.split(), "--plugin", tmp_path / "broken.py")
    assert (raised.traceback[-1].path.name, raised.traceback[-1].lineno) == ("broken.py", 1)


@pytest.fixture
def run(tmp_path):
    """A run whose plug-in this process has not imported."""
    with forgetting_plugins():
        succeed(saving(tmp_path / "run", *GATED, steps=2))
    return tmp_path / "run"


def test_a_run_and_its_checkpoints_record_their_plug_ins(run):
    checksum = hashlib.sha256(Path(GATED_FILE).read_bytes()).hexdigest()
    expected = [{"name": GATED_FILE, "sha256": checksum, "provides": ["the mixer 'gated'"]}]
    for file in (run / "run.json", run / "checkpoint/step-2/state.json"):
        assert json.loads(file.read_text())["plugins"] == expected


def test_a_plug_in_that_a_program_imports_is_recorded_and_an_edit_is_noticed(tmp_path):
    file = tmp_path / "flat.py"
    for steps, text in ((2, FLAT), (4, FLAT + "# An edit.")):
        file.write_text(text)
        with forgetting_plugins():
            runpy.run_path(str(file))
            said = succeed(saving(tmp_path / "run", "--lr_scheduler.name=flat", steps=steps))
    assert f"The plug-in {file} has been edited" in said.out + said.err


def test_a_model_asks_only_for_the_plug_ins_of_its_parts_and_no_export_is_suggested(tmp_path):
    more = [example("lion"), "--optimizer.name=lion", "--job.sample_prompt=a"]
    with forgetting_plugins():
        said = succeed(saving(tmp_path / "run", *GATED, *more, steps=1))
    assert " eval " in said.out and " export " not in said.out
    said = command("generate", tmp_path / "run", "--prompt=a")
    assert GATED_FILE in said.err and "lion" not in said.err


def test_a_command_that_needs_a_plug_in_names_it_and_imports_nothing(run):
    text = run.parent / "text.txt"
    for words in (
        ["eval", run, text],
        ["generate", run, "--prompt=a", "--max-new-tokens=1"],
        saving(run, *GATED[1:]),
    ):
        said = command(*words)
        assert said.status == 2 and f"Add --plugin {GATED_FILE}" in said.err, said.err
        assert not plugins.MIXERS
        with forgetting_plugins():
            assert command(*words, "--plugin", GATED_FILE).status == 0
    with pytest.raises(UserError, match="Add --plugin"):
        load_model(run)
    assert command("compare", run, run).status == 0
    assert not plugins.MIXERS
    load_config(run / "config.toml")
    assert load_model(run).blocks[0].attention.wg


@pytest.mark.slow
def test_run_train_imports_a_plug_in_on_every_rank_and_shows_its_traceback(tmp_path):
    def run_train(*words):
        variables = {"PYTHON": sys.executable, "NGPU": "2", "CUDA_VISIBLE_DEVICES": ""}
        words = [ROOT / "run_train.sh", *job(tmp_path / "run", "--model.args.n_layers=1"), *words]
        done = subprocess.run(
            words, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    (tmp_path / "flat.py").write_text(FLAT)
    status, said = run_train("--plugin", "flat.py", "--lr_scheduler.name=flat")
    assert status == 0, said
    assert len({line["lr"] for line in metrics(tmp_path / "run")}) == 1
    (tmp_path / "flat.py").write_text(FLAT.replace(": 1", ": 1 / 0"))
    status, said = run_train("--plugin", "flat.py", "--lr_scheduler.name=flat")
    assert status == 1 and 'flat.py", line 2' in said and "ZeroDivisionError" in said, said
