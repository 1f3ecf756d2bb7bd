"""Starts run_train.sh's launcher and its ranks as forks of this process, to save their imports."""

import contextlib
import gc
import importlib
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from titanlite import cli
from titanlite.runtime.device import peak_flops
from titanlite.runtime.signals import stop_signals
from titanlite.tools import torchrun

IMPORTED_LATE = (
    "titanlite.tools.train",
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.run",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
)
AroundRank = Callable[[int], contextlib.AbstractContextManager[object]]


def get_ready() -> None:
    """Do once what every rank would do for itself."""
    os.environ.update(NGPU="2", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    peak_flops(torch.device("cpu"), torch.float32)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # SIGXCPU would leave a core file.


class Fork:
    """Runs `main` as a new program in a session of its own. To torchrun, this is a `Popen`."""

    def __init__(self, main: Callable[[], int]) -> None:
        sys.stdout.flush()
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                _begin_afresh()
                status = main()
                sys.stdout.flush()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        self.process = psutil.Process(self.pid)

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            with contextlib.suppress(psutil.TimeoutExpired):
                self.returncode = int(self.process.wait(timeout))
        return self.returncode

    def poll(self) -> int | None:
        return self.wait(0)


def _begin_afresh() -> None:
    gc.freeze()  # A collection would copy every page that the forks share.
    os.setsid()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    for number in (*stop_signals(), signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def launch(folder: Path, words: list[str], output: tuple[int, int], around: AroundRank) -> Fork:
    """Start the launcher in `folder`. `output` has the reading end and the writing end."""

    def start_rank(_: object, __: object, environment: dict[str, str]) -> Any:
        def rank() -> int:
            os.environ.update(environment)
            with around(int(environment["RANK"])):
                return cli.main(["train", *words])

        return Fork(rank)

    def launcher() -> int:
        os.chdir(folder)
        reading, writing = output
        os.close(reading)
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        SubprocessHandler._popen = start_rank  # type: ignore[assignment]
        return torchrun.main(words)

    return Fork(launcher)
