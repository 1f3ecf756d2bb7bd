"""One launch of the job, with an accident or without."""

import contextlib
import ctypes
import json
import mmap
import os
import pty
import re
import resource
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.accidents import forks, hooks
from benchmarks.accidents.kinds import WRITE, Accident
from benchmarks.processes import PATIENCE_S, kill_all, require

LOG_OFFSET = 2**26
"""The log starts after a hole of this size, so that a limit on sizes can stop it alone."""


class Outcome(NamedTuple):
    status: int
    output: str


class _Progress(ctypes.Structure):
    """It lives in memory that the ranks share with this process."""

    _fields_ = [(name, ctypes.c_int) for name in ("reached", "struck", "failed_writes")]


class _Output:
    """Where the job's standard output and error go."""

    def __init__(self, kind: str, log: Path) -> None:
        self.received, self.is_open = b"", True
        if kind == "file":
            self.ends = os.open(log, os.O_RDONLY | os.O_CREAT), os.open(log, os.O_WRONLY)
            for end in self.ends:
                os.lseek(end, LOG_OFFSET, os.SEEK_SET)
        else:
            self.ends = pty.openpty() if kind == "terminal" else os.pipe()
        os.set_blocking(self.ends[0], False)

    def read(self) -> None:
        with contextlib.suppress(OSError):  # There is nothing to read just now.
            while self.is_open and (more := os.read(self.ends[0], 2**16)):
                self.received += more

    def close(self) -> None:
        if self.is_open:
            self.read()
            self.is_open = False
            for end in self.ends:
                os.close(end)


def _follow(launcher: forks.Fork, output: _Output) -> Iterator[None]:
    """Yield now and then, until the launcher has ended."""
    deadline = time.monotonic() + PATIENCE_S
    while launcher.poll() is None:
        output.read()
        require(time.monotonic() < deadline, f"the job hangs:\n{output.received.decode()}")
        time.sleep(0.01)
        yield


@contextlib.contextmanager
def _running(
    folder: Path, words: list[str], output: _Output, around: forks.AroundRank
) -> Iterator[forks.Fork]:
    launcher = forks.launch(folder, words, output.ends, around)
    try:
        yield launcher
    finally:
        if launcher.poll() is None:
            kill_all([*launcher.process.children(), launcher.process])
        output.close()


def run_through(
    folder: Path, words: list[str], around: forks.AroundRank = contextlib.nullcontext
) -> Outcome:
    output = _Output("pipe", folder / "log")
    with _running(folder, words, output, around) as launcher:
        list(_follow(launcher, output))
    return Outcome(launcher.returncode or 0, output.received.decode())


def run_noting_calls(folder: Path, words: list[str]) -> list[list[str]]:
    """Run the job unbroken, and return each rank's calls and writes."""

    @contextlib.contextmanager
    def noting(rank: int) -> Iterator[None]:
        calls: list[str] = []

        def note_write(path: str) -> bool:
            calls.append(WRITE + path)
            return False

        hooks.watch_calls(calls.append)
        hooks.watch_writes(note_write)
        yield
        (folder / f"calls-{rank}.json").write_text(json.dumps(calls))

    status, output = run_through(folder, words, noting)
    require(status == 0, f"the unbroken run exits with {status}:\n{output}")
    return [json.loads((folder / f"calls-{rank}.json").read_text()) for rank in range(2)]


def run_into(accident: Accident, folder: Path, words: list[str]) -> Outcome:
    """The chosen rank waits at its moment until this process has caused the accident."""
    kind, progress = accident.kind, _Progress.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
    calls = 0

    def wait_at_moment(function: str) -> None:
        nonlocal calls
        calls += function == accident.function
        if calls == accident.call and not progress.reached:
            progress.reached = os.getpid()
            while not progress.struck:
                time.sleep(0.002)

    def is_full(path: str) -> bool:
        has_filled = progress.struck and progress.failed_writes < accident.failures
        fails = bool(has_filled and kind.full and re.match(kind.full, path))
        progress.failed_writes += fails
        return fails

    @contextlib.contextmanager
    def hooked(rank: int) -> Iterator[None]:
        if rank == accident.rank:
            hooks.watch_calls(wait_at_moment)
        if kind.full:
            hooks.watch_writes(is_full)
        yield

    output = _Output(kind.output, folder / "log")
    with _running(folder, words, output, hooked) as launcher:
        for _ in _follow(launcher, output):
            if progress.reached and not progress.struck:
                _strike(accident, folder, output, launcher.process, progress.reached)
                progress.struck = True
    said = output.received.decode(errors="replace")
    require(progress.struck, f"the moment never came:\n{said}")
    require(progress.failed_writes or not kind.full, f"no write failed:\n{said}")
    return Outcome(launcher.returncode or 0, said)


def _strike(
    accident: Accident, folder: Path, output: _Output, launcher: psutil.Process, waiting: int
) -> None:
    kind, everyone = accident.kind, [launcher, *launcher.children()]
    if kind.deletes_cache:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    if kind.loses_output and kind.output != "file":
        output.close()
    victims = {"one rank": [waiting], "the launcher": [launcher.pid]}
    for process in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):  # Rank 1 ends before rank 0's sample.
            if kind.limits_size or kind.output == "file":
                limit = accident.size_limit if kind.limits_size else LOG_OFFSET
                process.rlimit(resource.RLIMIT_FSIZE, (limit, limit))
            if kind.signal and process.pid in victims.get(kind.victim, [process.pid]):
                process.send_signal(kind.signal)
