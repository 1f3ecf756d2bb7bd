"""Requests to stop early. If only one rank gets one, the step's statistics carry it to the rest."""

import contextlib
import os
import signal
import threading
import time

SIGNAL, TIME_LIMIT, FAULT = 1, 2, 3
CAUSES = {SIGNAL: "a signal", TIME_LIMIT: "job.time_limit_minutes", FAULT: "an error"}


def stop_signals() -> list[signal.Signals]:
    """Schedulers warn with these. A hangup that is ignored, as under nohup, stays ignored."""
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return numbers if is_ignored else [*numbers, signal.SIGHUP]


class StopRequests(contextlib.ExitStack):
    """Until `listen` is called, and again after the block, a signal simply ends the process."""

    def __init__(self, deadline: float | None) -> None:
        super().__init__()
        self.deadline = deadline
        self.received: list[int] = []

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self.callback(signal.signal, number, signal.signal(number, self._note))

    def cause(self) -> int:
        """Return why this rank wants to stop, or 0."""
        if self.received:
            return SIGNAL
        is_late = self.deadline is not None and time.monotonic() > self.deadline
        return TIME_LIMIT if is_late else 0

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self.received.append(number)


def die_with_launcher() -> None:
    """Exit when torchrun does. If it is killed, its ranks would run on and keep the folder locked."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    # The launcher passes its pid, since it is no longer the parent if it died during our imports.
    launcher = int(os.environ.get("TITANLITE_LAUNCHER_PID", os.getppid()))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
