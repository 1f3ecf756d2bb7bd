"""Absurd values and files get one quick line."""

import json

import pytest

from tests.support.runs import command, job, train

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
        ("--training.z_loss=0.1", "Did you mean moe.z_loss_coeff?"),
    ],
)
def test_a_flag_past_its_limit_is_named(flag, said):
    found = command("config", flag)
    assert found.status == 2 and said in found.err


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("job.toml", f"a = {DEEP}", "nested too deeply"),
        ("config.json", DEEP, "nested too deeply"),
        ("config.json", json.dumps(LLAMA | {"rope_scaling": "linear"}), "rope_scaling is 'linear'"),
        ("config.json", json.dumps(LLAMA | {"hidden_size": "wide"}), "config.json"),
    ],
    ids=["deep TOML", "deep JSON", "rope", "a width"],
)
def test_a_malformed_file_is_named(tmp_path, name, text, said):
    (file := tmp_path / name).write_text(text)
    words = [file] if name == "job.toml" else ["--model.name=llama3", f"--model.flavor={file}"]
    found = command("config", *words)
    assert found.status == 2 and said in found.err and name in found.err


def test_control_characters_in_a_users_text_do_not_reach_the_terminal(tmp_path):
    shown = train(tmp_path / "run", "--job.description=\x1b[2Jgone").out
    assert r"Job: \x1b[2Jgone" in shown and "\x1b" not in shown
    assert "\x1b" not in command("train", *job(tmp_path / "b", "--model.name=\x1b[2J")).err
