import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.saves import history, names, saving, succeed
from titanlite.checkpoint import store
from titanlite.runtime.signals import SIGNAL, StopRequests

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGTERM, 1), (signal.SIGUSR1, 2), (signal.SIGINT, 1), (signal.SIGHUP, 2)],
)
def test_a_signal_to_run_train_saves_the_last_step_and_exits_cleanly(tmp_path, number, ranks):
    run = tmp_path / "run"
    words = saving(run, "--checkpoint.interval=5000", steps=5000)[1:]
    env = os.environ | {"PYTHON": sys.executable, "NGPU": str(ranks), "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [ROOT / "run_train.sh", *words], env=env, process_group=0, **pipes
    ) as job:
        assert any("step:  1 " in line for line in job.stdout)
        os.killpg(job.pid, number)  # As a terminal does.
        output = job.stdout.read()
    last = len(history(run))
    assert job.returncode == 0, output
    assert f"Stopped after step {last} by a signal" in output
    assert names(run) == [f"step-{last}"]
    assert not store.damage(run / f"checkpoint/step-{last}")


def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path):
    said = succeed(saving(tmp_path / "run", steps=9), ranks=2, stop_in=3, culprit=1)
    assert "Stopped after step 3 by a signal" in said.out
    assert names(tmp_path / "run") == ["step-2", "step-3"]


def test_the_time_limit_saves_and_stops_each_launch(tmp_path):
    for step in (1, 2):
        said = succeed(saving(tmp_path / "run", "--job.time_limit_minutes=1e-9"), ranks=2)
        assert f"Stopped after step {step} by job.time_limit_minutes" in said.out
    assert names(tmp_path / "run") == ["step-1", "step-2"]


def test_a_second_ctrl_c_is_at_once_and_the_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    with StopRequests(None) as requests:
        requests.listen()
        assert not requests.cause()
        signal.raise_signal(signal.SIGINT)
        assert requests.cause() == SIGNAL
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_rank_whose_launcher_is_already_gone_exits():
    code = "import time, titanlite.runtime.signals as s; s.die_with_launcher(); time.sleep(20)"
    env = os.environ | {"TORCHELASTIC_RUN_ID": "job", "TITANLITE_LAUNCHER_PID": "-1"}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.slow
def test_reruns_after_sigkill_end_as_the_unbroken_run_does():
    """A rank is killed during a background save, and then the launcher during a step."""
    script = [sys.executable, "-m", "benchmarks", "kill", "--chains=0", "--kills=2"]
    done = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed") == 2
