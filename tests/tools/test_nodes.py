"""Two launchers on loopback, started by hand or by the Slurm script."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support.jobs import metrics
from tests.support.ranks import on_ranks
from tests.support.runs import job, train
from titanlite.errors import UserError
from titanlite.tools.torchrun import _nodes

ROOT = Path(__file__).parents[2]

# Like srun, this starts a task on each node, passes USR1 on, and waits for them all.
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for node in 0 1; do
    SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2] \\
        SLURM_NODEID=$node SLURM_PROCID=$node SLURM_LOCALID=0 "$@" &
    tasks+=($!)
done
trap 'kill -USR1 "${tasks[@]}"' USR1
for task in "${tasks[@]}"; do
    while kill -0 "$task" 2>/dev/null; do wait "$task"; done
    wait "$task" || exit
done
"""


def spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextlib.contextmanager
def started(log, *command, **variables):
    variables |= {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
    env = os.environ | {name: str(value) for name, value in variables.items()}
    with log.open("a") as file:
        process = psutil.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()


def wait_for(path, log):
    deadline = time.monotonic() + 180
    while not path.exists():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.005)


@pytest.mark.slow
def test_two_nodes_restart_after_a_rank_dies_and_end_with_one_nodes_losses(tmp_path):
    run, log = tmp_path / "two", tmp_path / "log"
    more = ["--training.steps=12", "--parallelism.expert_parallel_degree=4"]
    words = job(run, *more, "--checkpoint.enable", "--checkpoint.interval=3")
    both = dict(NNODES=2, NGPU=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=spare_port())
    with (
        started(log, "./run_train.sh", *words, **both, NODE_RANK=0, PET_MAX_RESTARTS=1) as first,
        started(log, "./run_train.sh", *words, **both, NODE_RANK=1, PET_MAX_RESTARTS=1) as second,
    ):
        wait_for(run / "checkpoint/step-3", log)
        next(rank for rank in second.children() if rank.environ()["RANK"] == "3").kill()
        assert [first.wait(180), second.wait(180)] == [0, 0], log.read_text()
    assert "No answer from rank 3" in log.read_text()
    assert "Resum" in log.read_text()
    on_ranks(4, train, tmp_path / "one", *more)
    assert [m["loss"] for m in metrics(run)] == [m["loss"] for m in metrics(tmp_path / "one")]


def slurm(folder, srun):
    """The variables of a batch job whose srun and scontrol are stand-ins."""
    for name, text in {"srun": srun, "scontrol": f'#!/bin/sh\necho "$@" >{folder}/asked'}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": 77}


@pytest.mark.slow
def test_the_slurm_script_saves_before_the_time_limit_and_requeues(tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    words = [w for w in job(run, "--training.steps=100000") if w != "--checkpoint.no-enable"]
    variables = slurm(tmp_path, SRUN) | {"NGPU": 1, "MASTER_PORT": spare_port()}
    with started(log, "bash", "scripts/train.slurm", *words, **variables) as script:
        wait_for(run / "gradients.jsonl", log)
        script.send_signal(signal.SIGUSR1)
        assert script.wait(120) == 0, log.read_text()
    assert (run / f"checkpoint/step-{metrics(run)[-1]['step']}").is_dir()
    assert "Layout: shard 2" in log.read_text()
    assert (tmp_path / "asked").read_text() == "requeue 77\n"


@pytest.mark.parametrize("status", [0, 2])
def test_the_slurm_script_does_not_requeue_a_job_that_ends_by_itself(tmp_path, status):
    variables = slurm(tmp_path, f"#!/bin/sh\nsleep 0.1; exit {status}")
    with started(tmp_path / "log", "bash", "scripts/train.slurm", **variables) as script:
        assert script.wait(60) == status
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"NNODES": "two"}, "NNODES=two should be a whole number"),
        ({"NNODES": "2"}, "set NODE_RANK on each node, from 0 to 1"),
        ({"NNODES": "2", "NODE_RANK": "2"}, "set NODE_RANK on each node, from 0 to 1"),
        ({"NNODES": "2", "NODE_RANK": "1"}, "set MASTER_ADDR"),
        ({"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "70000"}, "65535"),
    ],
)
def test_a_wrong_node_variable_is_named(variables, expected):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        pytest.raises(UserError, match=expected),
    ):
        _nodes(timeout=1)
