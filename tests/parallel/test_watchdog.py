"""Jobs in which one rank dies, hangs or dawdles. Each has fresh processes, since they may exit."""

import gc
import os
import resource
import signal
import socket
import sys
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.support.jobs import metrics
from tests.support.ranks import context
from tests.support.runs import job
from titanlite.checkpoint import store
from titanlite.cli import main
from titanlite.config.schema import Comm
from titanlite.errors import UserError
from titanlite.nn.attention import GroupedQueryAttention
from titanlite.parallel.layout import Layout
from titanlite.parallel.mesh import World
from titanlite.runtime import watchdog
from titanlite.runtime.process_group import RankInfo, process_group
from titanlite.runtime.sockets import make_room_for
from titanlite.train.batches import BatchSource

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
    "data": (BatchSource, "_open", 1),
}


def rank_main(rank, ranks, port, run, place, fault, words, others):
    """The last rank meets `fault` at `place`, and the rest meet `others`."""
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
        if len(calls) == nth_call:
            (fault if dist.get_rank() == ranks - 1 else others)()
        return original(*args)

    setattr(owner, name, faulty)
    timeout = f"--comm.train_timeout_seconds={TIMEOUT}"
    saving = ["--checkpoint.enable", "--checkpoint.interval=2"]
    sys.exit(main(["train", *job(run, timeout, *saving, *words)]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def run_with_fault(run, ranks, place, fault, *words, others=int):
    """Returns the exit status and the output of each healthy rank."""
    job(run)
    port = free_port()
    processes = [
        context.Process(
            target=rank_main, args=(rank, ranks, port, run, place, fault, words, others)
        )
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("place", ["save", "data"])
def test_saves_and_data_preparation_may_outlast_the_timeouts(tmp_path, place):
    ((status, log),) = run_with_fault(tmp_path / "run", 2, place, dawdle)
    assert status == 0, log
    assert len(metrics(tmp_path / "run")) == 3


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def wait_as_nccl_sets_up():
    dist.distributed_c10d._get_default_store().get("a key that no rank sets")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (die, "No answer from rank 2 on {}:"),
        (run_out_of_memory, "rank 2 on {} failed with OutOfMemoryError: CUDA out of memory"),
    ],
)
def test_ranks_that_no_collective_wakes_leave_long_before_the_timeout(tmp_path, fault, verdict):
    patient = ["--comm.train_timeout_seconds=600", "--training.global_batch_size=3"]
    results = run_with_fault(
        tmp_path / "run", 3, "step 2", fault, *patient, others=hang_in_a_driver
    )
    for status, log in results:
        assert status == 1, log
        assert verdict.format(socket.gethostname()) in log, log
    assert ("To use less" in (tmp_path / "rank2.log").read_text()) == (fault is run_out_of_memory)


@pytest.mark.slow
def test_a_rank_that_blocks_the_default_store_still_answers_the_alarm(tmp_path):
    ((status, log),) = run_with_fault(tmp_path / "run", 2, "step 2", wait_as_nccl_sets_up)
    assert status == 1, log
    assert "Behind the others: rank 1" in log and "in wait_as_nccl_sets_up" in log, log


def sockets_of_a_job(rank, ranks, port, counts):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), CUDA_VISIBLE_DEVICES="")
    os.environ.pop("TORCH_GLOO_LAZY_INIT", None)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with process_group(RankInfo(rank, ranks, rank, ranks), Comm()):
        world = World(Layout(shard=ranks, expert=2), torch.device("cpu"))
        with watchdog.Watchdog(world, 60):
            connections = psutil.Process().net_connections()
            peers = {each.raddr for each in connections if each.raddr and each.raddr.port != port}
            counts.put((rank, len(peers), resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def test_a_rank_connects_to_its_neighbours_and_not_to_every_rank():
    ranks, counts, port = 6, context.SimpleQueue(), free_port()
    processes = [
        context.Process(target=sockets_of_a_job, args=(rank, ranks, port, counts))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * ranks
    for rank, connections, limit in (counts.get() for _ in range(ranks)):
        # Two neighbours in the ring of gathers, and two on the lifeline. Rank 0 holds the store.
        assert connections <= 4 or rank == 0
        assert limit > 200


def test_a_limit_on_open_files_that_is_too_low_is_refused():
    limited = mock.patch("resource.getrlimit", return_value=(1024, 1024))
    with limited, pytest.raises(UserError, match=r"512 ranks .* `ulimit -Hn` is 1024"):
        make_room_for(512)


def lose_the_lifeline():
    (lifeline,) = (each for each in gc.get_objects() if type(each) is watchdog.Lifeline)
    lifeline.broken_at = time.monotonic()
    time.sleep(4)


def test_a_closed_lifeline_does_not_end_a_job_whose_ranks_live(tmp_path):
    patient = "--comm.train_timeout_seconds=600"
    ((status, log),) = run_with_fault(tmp_path / "run", 2, "step 2", lose_the_lifeline, patient)
    assert status == 0, log
