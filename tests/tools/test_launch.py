import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import metrics
from tests.support.runs import command, job, train

ROOT = Path(__file__).parents[2]


def run_train(cwd, *words, **variables):
    env = os.environ | {"PYTHON": sys.executable, "NGPU": "2", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [ROOT / "run_train.sh", *words],
        cwd=cwd,
        env=env | variables,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def test_two_ranks_train_on_gloo_and_speak_once(tmp_path):
    (tmp_path / "job.toml").write_text(command("config", *job(tmp_path / "one")).out)
    words = ["--job.dump_folder", "two", "--training.gc_debug"]
    status, output = run_train(tmp_path, *words, CONFIG_FILE="job.toml")
    assert status == 0, output
    for text in ("2 gloo process", "training.gc_debug", "step:  1 ", "step:  3 "):
        assert output.count(text) == 1, output
    assert json.loads((tmp_path / "two/run.json").read_text())["layout"]["shard"] == 2
    assert len(metrics(tmp_path / "two")) == 3
    train(tmp_path / "one", "--training.mixed_precision_param=float32")
    assert command("compare", tmp_path / "one", tmp_path / "two", "--rtol=1e-4").status == 0


@pytest.mark.parametrize(
    ("word", "variables", "expected"),
    [
        ("--training.seq_length=8", {}, "Did you mean training.seq_len?"),
        # The ranks find this one.
        pytest.param(
            "--training.dataset_path=absent.txt", {}, "absent.txt", marks=pytest.mark.slow
        ),
        ("--debug.seed=1", {"CONFIG_FILE": "absent.toml"}, "cannot read absent.toml"),
        ("--debug.seed=1", {"PYTHON": "absent"}, "PYTHON=absent is not a program"),
    ],
)
def test_a_mistake_is_printed_once_without_a_traceback(tmp_path, word, variables, expected):
    status, output = run_train(tmp_path, word, **variables)
    assert (status, output.count("error:"), output.count(expected)) == (2, 1, 1), output
    assert "Traceback" not in output


def test_a_model_that_cannot_fit_stops_with_the_numbers_before_it_starts(tmp_path):
    words = ["--model.name=deepseek_v3", "--model.flavor=671B", f"--job.dump_folder={tmp_path}/run"]
    status, _, err = command("train", *words)
    assert status == 2
    assert "671,026,404,352 parameters" in err
    needed, available = (float(n.replace(",", "")) for n in re.findall(r"([\d,.]+) GiB", err)[:2])
    assert needed == pytest.approx(671_026_404_352 * 16 / 2**30, rel=0.01)
    assert 0 < available < needed
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key", ["data_parallel_shard_degree", "data_parallel_replicate_degree"])
def test_a_layout_that_needs_more_ranks_is_refused(tmp_path, key):
    said = command("train", *job(tmp_path / "run", f"--parallelism.{key}=2"))
    assert said.status == 2
    assert f"parallelism.{key} = 2" in said.err


@pytest.mark.slow
def test_a_program_can_run_twice_under_torchrun(tmp_path):
    runs = [job(tmp_path / name, "--training.steps=1") for name in "ab"]
    (script := tmp_path / "twice.py").write_text(
        "import os, time, titanlite\n"
        f"for words in {runs!r}:\n"
        "    time.sleep(int(os.environ['RANK']))  # Rank 0 finds the first run's addresses.\n"
        "    titanlite.run(titanlite.load_config(None, [*words, '--comm.init_timeout_seconds=60']))\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    words = [*torchrun, "--local-addr=127.0.0.1", script]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.count("Training is complete") == 2
