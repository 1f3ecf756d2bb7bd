"""Jobs in which one rank dies, hangs or dawdles. Each has fresh processes, since they may exit."""

import os
import signal
import socket
import sys
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.jobs import metrics
from tests.support.ranks import context
from tests.support.runs import job
from titanlite.checkpoint import store
from titanlite.cli import main
from titanlite.nn.attention import GroupedQueryAttention
from titanlite.parallel import watchdog
from titanlite.train.feed import Feed

TIMEOUT = 3


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang_in_a_driver():
    time.sleep(600)


def dawdle():
    time.sleep(TIMEOUT + 1)


PLACES = {
    "step 2": (GroupedQueryAttention, "forward", 3),
    "save": (store, "save", 1),
    "data": (Feed, "_open", 1),
}


def rank_main(rank, ranks, port, run, place, fault, words):
    """The last rank meets `fault` at `place`."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    log = os.open(run.parent / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    # A dawdling rank must outlast the backend's own timeout too, which these seconds add to.
    watchdog.ANSWER_SECONDS = 0 if fault is dawdle else 2
    owner, name, nth_call = PLACES[place]
    original, calls = getattr(owner, name), []

    def faulty(*args):
        calls.append(name)
        if place == "data":  # As a short init_timeout_seconds would, without hurrying the start.
            args[0].world.set_timeout(TIMEOUT)
        if len(calls) == nth_call and dist.get_rank() == ranks - 1:
            fault()
        return original(*args)

    setattr(owner, name, faulty)
    timeout = f"--comm.train_timeout_seconds={TIMEOUT}"
    saving = ["--checkpoint.enable", "--checkpoint.interval=2"]
    sys.exit(main(["train", *job(run, timeout, *saving, *words)]))


def run_with_fault(run, ranks, place, fault, *words):
    """Returns the exit status and the output of each healthy rank."""
    job(run)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    processes = [
        context.Process(target=rank_main, args=(rank, ranks, port, run, place, fault, words))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + 60
        for process in processes[:-1]:
            process.join(max(0, deadline - time.monotonic()))
        logs = [(run.parent / f"rank{rank}.log").read_text() for rank in range(ranks - 1)]
        return [(process.exitcode, log) for process, log in zip(processes, logs, strict=False)]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    ("ranks", "place", "fault", "verdict", "frame"),
    [
        (4, "step 2", hang_in_a_driver, "Behind the others: rank 3 on {}.", "in hang_in_a_driver"),
        (2, "step 2", die, "No answer from rank 1 on {}:", "in train_step"),
        (2, "save", freeze, "No answer from rank 1 on {}:", "in save"),
    ],
)
def test_a_dead_or_stuck_rank_ends_the_job_with_its_name_and_a_stack(
    tmp_path, ranks, place, fault, verdict, frame
):
    experts = "--parallelism.expert_parallel_degree=2"
    for status, log in run_with_fault(tmp_path / "run", ranks, place, fault, experts):
        assert status == 1, log
        assert verdict.format(socket.gethostname()) in log and frame in log, log


@pytest.mark.parametrize("place", ["save", "data"])
def test_saves_and_data_preparation_may_outlast_the_timeouts(tmp_path, place):
    ((status, log),) = run_with_fault(tmp_path / "run", 2, place, dawdle)
    assert status == 0, log
    assert len(metrics(tmp_path / "run")) == 3
