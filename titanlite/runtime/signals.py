"""Requests to stop early. If only one rank gets one, the step's statistics carry it to the rest."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

SIGNAL, TIME_LIMIT, FAULT = 1, 2, 3
CAUSES = {SIGNAL: "a signal", TIME_LIMIT: "job.time_limit_minutes", FAULT: "an error"}


def stop_signals() -> list[signal.Signals]:
    """Schedulers warn with these. A hangup that is ignored, as under nohup, stays ignored."""
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return numbers if is_ignored else [*numbers, signal.SIGHUP]


@contextlib.contextmanager
def stop_requests(deadline: float | None) -> Iterator[Callable[[], int]]:
    """Yield a function that returns why this rank wants to stop, or 0. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def cause() -> int:
        late = deadline is not None and time.monotonic() > deadline
        if received:
            return SIGNAL
        return TIME_LIMIT if late else 0

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in stop_signals() if on_main_thread}
    try:
        yield cause
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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
