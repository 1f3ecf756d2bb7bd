"""Watches and ends the processes that a part has started. It does not import PyTorch."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from titanlite.errors import RunFailure

PATIENCE_S = 180


def peak_rss() -> int:
    """Return this process's peak resident bytes. Unlike getrusage, this ignores its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def require(condition: object, problem: str) -> None:
    if not condition:
        raise RunFailure(problem)


def wait_until(condition: Callable[[], object], what: str, seconds: float = PATIENCE_S) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}.")
        time.sleep(0.005)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def logged_steps(run: Path) -> list[dict[str, Any]]:
    """Return the metrics that a job has written so far, without a line that it has not finished."""
    file = run / "metrics.jsonl"
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in whole_lines]
