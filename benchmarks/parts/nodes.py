"""Checks multi-node training on one Linux machine, with two launchers of two CPU ranks each.

It trains on one node, and then on two. It kills the second node, restarts, cuts the link, and
restarts again. Each fault must end the job promptly, and the losses must be the one node's, bit
for bit. Each node gets a new network namespace, which needs `unshare`, `nsenter` and `ip` but not
root, and changes nothing on the machine's own network. On loopback there is no link to cut, so
the second node is frozen instead.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import ROOT
from benchmarks.processes import kill_all, logged_steps, require, wait_until
from titanlite.errors import RunFailure

STEPS, SAVE_EVERY, TIMEOUT = 24, 4, 5
PROMPTLY = TIMEOUT + 25
JOB = [
    "--model.args.dim=32",
    "--training.seq_len=16",
    "--training.local_batch_size=2",
    f"--training.steps={STEPS}",
    "--lr_scheduler.warmup_steps=2",
    "--parallelism.expert_parallel_degree=4",
    f"--checkpoint.interval={SAVE_EVERY}",
    f"--comm.train_timeout_seconds={TIMEOUT}",
    "--validation.no-enable",
    "--metrics.no-enable-tensorboard",
    "--job.sample_prompt=None",
    "--debug.deterministic",
]


@dataclass(frozen=True)
class Node:
    address: str = "127.0.0.1"
    interface: str = "lo"
    enter: tuple[str, ...] = ()
    """These words run a command on this node."""

    def ip(self, words: str) -> None:
        subprocess.run([*self.enter, "ip", *words.split()], check=True)


@contextlib.contextmanager
def namespaces() -> Iterator[list[Node]]:
    """Yield two nodes with a link between them. Each lasts as long as the `cat` that holds it open."""
    with contextlib.ExitStack() as stack:

        def hold(*command: str) -> int:
            words = [*command, "sh", "-c", "echo made; exec cat"]
            holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            made = holder.stdout and holder.stdout.readline()
            require(made, "cannot make a network namespace here. Use --loopback.")
            return holder.pid

        def enter(pid: int) -> tuple[str, ...]:
            return "nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"

        first = hold("unshare", "--map-root-user", "--net")
        second = hold(*enter(first), "unshare", "--net")
        nodes = [
            Node(f"10.0.0.{n + 1}", f"link{n}", enter(pid)) for n, pid in enumerate([first, second])
        ]
        nodes[0].ip(f"link add name link0 type veth peer name link1 netns {second}")
        for node in nodes:
            node.ip(f"address add {node.address}/24 dev {node.interface}")
            node.ip(f"link set {node.interface} up")
            node.ip("link set lo up")
        yield nodes


def processes_of(launcher: subprocess.Popen[bytes]) -> list[psutil.Process]:
    if launcher.poll() is not None:
        return []
    process = psutil.Process(launcher.pid)
    return [process, *process.children(recursive=True)]


def kill(launcher: subprocess.Popen[bytes]) -> None:
    kill_all(processes_of(launcher))
    launcher.wait()


@contextlib.contextmanager
def launched(nodes: list[Node], run: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Start four ranks, spread over `nodes`. Their output is shown if the check fails meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    variables = {
        "PYTHON": sys.executable,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": 1,
        "CONFIG_FILE": "",
        "PET_MAX_RESTARTS": 0,
        "NNODES": len(nodes),
        "NGPU": 4 // len(nodes),
        "MASTER_ADDR": nodes[0].address,
        "MASTER_PORT": port,
    }
    words = [*JOB, f"--job.dump_folder={run}", f"--training.dataset_path={ROOT / 'docs/config.md'}"]
    launchers = []
    try:
        for rank, node in enumerate(nodes):
            own = variables | {"NODE_RANK": rank, "GLOO_SOCKET_IFNAME": node.interface}
            env = os.environ | {name: str(value) for name, value in own.items()}
            with log_of(run, rank).open("w") as log:
                command = [*node.enter, str(ROOT / "run_train.sh"), *words]
                launchers.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        yield launchers
    except RunFailure:
        for rank in range(len(nodes)):
            print(f"Node {rank} said:\n{log_of(run, rank).read_text()}", file=sys.stderr)
        raise
    finally:
        for launcher in launchers:
            kill(launcher)


def log_of(run: Path, node: int) -> Path:
    return run.with_name(f"{run.name}-node{node}.log")


def statuses(launchers: list[subprocess.Popen[bytes]], seconds: float) -> list[int]:
    wait_until(lambda: all(each.poll() is not None for each in launchers), "the end", seconds)
    return [launcher.returncode for launcher in launchers]


def finish(nodes: list[Node], run: Path) -> list[float]:
    with launched(nodes, run) as launchers:
        require(not any(statuses(launchers, 300)), "the job failed.")
    return [line["loss"] for line in logged_steps(run)]


def break_at(step: int, fault: str, nodes: list[Node], run: Path) -> None:
    """Train until `step` is saved, and then kill the second node, cut it off or freeze it."""
    with launched(nodes, run) as launchers:
        wait_until((run / f"checkpoint/step-{step}").exists, f"step {step}")
        start, survivors = time.monotonic(), launchers[:1]
        if fault == "kill":
            kill(launchers[1])
        elif fault == "cut":
            nodes[1].ip(f"link set {nodes[1].interface} down")
            survivors = launchers
        else:
            for process in processes_of(launchers[1]):
                process.suspend()
        ended_with = set(statuses(survivors, PROMPTLY))
        require(ended_with == {1}, f"the job did not fail after the {fault}.")
        print(f"{fault} after step {step}: the job failed in {time.monotonic() - start:.0f} s.")
        culprits = ["No answer from rank 2", "node of rank 0"]
        for node, culprit in enumerate(culprits[: len(survivors)]):
            said = [line for line in log_of(run, node).read_text().splitlines() if culprit in line]
            require(said, f"node {node} did not name the ranks that it lost.")
            print(f"  node {node}: {said[0]}")
    if fault == "cut":
        nodes[1].ip(f"link set {nodes[1].interface} up")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--loopback", action="store_true", help="use no network namespaces")
    loopback = parser.parse_args(words).loopback
    network = contextlib.nullcontext([Node(), Node()]) if loopback else namespaces()
    with network as nodes, tempfile.TemporaryDirectory() as folder:
        expected = finish(nodes[:1], Path(folder, "one"))
        run = Path(folder, "two")
        break_at(SAVE_EVERY, "kill", nodes, run)
        break_at(3 * SAVE_EVERY, "freeze" if loopback else "cut", nodes, run)
        actual = finish(nodes, run)
    if actual != expected or len(actual) != STEPS:
        raise RunFailure(f"the losses differ.\nOne node: {expected}\nTwo nodes: {actual}")
    print(f"All {STEPS} losses equal the unbroken one-node run's, bit for bit.")
    return 0
