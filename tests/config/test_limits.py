"""Absurd values and files get one quick line."""

import json
import sys
import tomllib

import pytest

from tests.support.runs import command, job, train
from titanlite.cli import main

DEEP = "[" * 5000 + "]" * 5000
LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 272}
LLAMA |= {"num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        (f"--training.steps={10**20}", "less than or equal to"),
        (f"--comm.init_timeout_seconds={10**14}", "less than or equal to"),
        (f"--validation.seq_len={10**9}", "less than or equal to"),
        ("--model.args.n_layers=1000000", "less than or equal to 10000"),
        ("--job.dump_folder=lat\udce9n", "job.dump_folder is not UTF-8"),
        ("--job.dump_folder=~outputs/a", "Begin it with ~/"),
        ("--plugin=~plugins/a.py", "Begin it with ~/"),
        ("--job.dump_folder=a\0b", "job.dump_folder has a null character"),
        (f"--model.flavor={'a' * 300}", "File name too long"),
        pytest.param(f"--training.steps={DEEP}", "[[...: it should be a whole", id="deep"),
        ("--training.z_loss=0.1", "Did you mean training.z_loss_coeff?"),
        ("--training.aux_loss_coeff=0.1", "moe.aux_loss_coeff"),
    ],
)
def test_a_flag_past_its_limit_is_named(flag, said):
    found = command("config", flag)
    assert found.status == 2 and said in found.err


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("job.toml", f"a = {DEEP}", "nested too deeply"),
        ("job.toml", "a." * 2000 + "a = 1", "nested too deeply"),
        ("job.toml", "training.steps = 0x" + "f" * 5000, "thousands of digits"),
        ("config.json", "9" * 5000, "thousands of digits"),
        ("config.json", DEEP, "nested too deeply"),
        ("config.json", json.dumps(LLAMA | {"rope_scaling": "linear"}), "rope_scaling is 'linear'"),
        ("config.json", json.dumps(LLAMA | {"hidden_size": "wide"}), "config.json"),
    ],
    ids=[
        "deep TOML",
        "a deep key",
        "a long number",
        "long in JSON",
        "deep JSON",
        "rope",
        "a width",
    ],
)
def test_a_malformed_file_is_named(tmp_path, name, text, said):
    (file := tmp_path / name).write_text(text)
    words = [file] if name == "job.toml" else ["--model.name=llama3", f"--model.flavor={file}"]
    found = command("config", *words)
    assert found.status == 2 and said in found.err and name in found.err


def test_control_characters_in_a_users_text_do_not_reach_the_terminal(tmp_path):
    codes = "\x1b[2J\x9b2J\x07"
    run, other, out = (tmp_path / f"{name}{codes}" for name in ("run", "other", "out"))
    flags = [
        f"--job.description={codes}gone",
        f"--job.sample_prompt={codes}",
        "--checkpoint.enable",
    ]
    trained = train(run, *flags, "--job.print_config", "--training.steps=1")
    assert r"Job: \x1b[2J\x9b2J\x07gone" in trained.out
    train(other, "--training.steps=1")
    config = command("config", *job(run, *flags))
    assert tomllib.loads(config.out)["job"]["description"] == f"{codes}gone"
    for said in (
        trained,
        config,
        command("compare", run, other),
        command("export", run, out),
        command("prepare", tmp_path / "text.txt", "--out", out / "shards"),
        command("eval", run, codes),
        command("train", *job(run, f"--model.name={codes}")),
    ):
        assert "2J" in said.out + said.err
        assert not set("\x1b\x9b\x07") & set(said.out + said.err)


def test_a_usage_error_spells_out_control_characters(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "\x1b[2J"])
    assert r"unrecognized arguments: \x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"\x1b[2J"), (False, "\x1b[2J")])
def test_a_continuation_is_exact_except_on_a_terminal(capsys, monkeypatch, is_terminal, shown):
    monkeypatch.setattr("titanlite.tools.generate.generate", lambda *_: print("\x1b[2J", end=""))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["generate", "run", "--prompt=a"]) == 0
    assert capsys.readouterr().out == shown
