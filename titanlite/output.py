"""Logging and error messages, each shown once although many ranks run the same code."""

import contextlib
import hashlib
import io
import logging
import os
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from titanlite.errors import UserError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that would command a terminal, as they may be in a user's text."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Printable:
    """A stream that passes its text through `printable`."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def printing_plain_text() -> contextlib.AbstractContextManager[object]:
    """Within this, `print` cannot command a terminal. Nor can a progress bar on standard output."""
    return contextlib.redirect_stdout(_Printable(sys.stdout) if sys.stdout else None)


class _Handler(logging.Handler):
    def __init__(self, info_to_stdout: bool, prefix: str) -> None:
        super().__init__()
        self.info_to_stdout, self.prefix = info_to_stdout, prefix
        self.stamped = logging.Formatter("[titanlite] %(asctime)s - %(levelname)s - %(message)s")

    def emit(self, record: logging.LogRecord) -> None:
        notice = record.levelno > logging.INFO
        # Look the stream up each time, since the progress bar swaps it to print above itself.
        stream = sys.stdout if self.info_to_stdout and not notice else sys.stderr
        if self.info_to_stdout and not os.isatty(1):
            text = self.stamped.format(record)
        elif notice:
            text = f"note: {record.getMessage()}"
        else:
            text = record.getMessage()
        stream.write(f"{self.prefix}{printable(text)}\n")
        stream.flush()


class _Forgiving(io.FileIO):
    """A standard stream that drops what it cannot write, and says so once on the other."""

    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not self.has_failed:
                name, other = ("output", 2) if self.fileno() == 1 else ("error", 1)
                note = (
                    f"note: cannot write to standard {name}: {error.strerror}. The run goes on.\n"
                )
                with contextlib.suppress(OSError):
                    os.write(other, note.encode())
            self.has_failed = True
            return len(data)


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Within this, a closed pipe or terminal, or a log's full disk, fails no print."""
    with contextlib.ExitStack() as stack:
        for stream, original, redirect in (
            (sys.stdout, sys.__stdout__, contextlib.redirect_stdout),
            (sys.stderr, sys.__stderr__, contextlib.redirect_stderr),
        ):
            if stream is original and original is not None:
                original.flush()
                raw = io.BufferedWriter(_Forgiving(original.fileno(), "w", closefd=False))
                text = io.TextIOWrapper(raw, original.encoding, "backslashreplace", None, True)
                stack.callback(text.flush)
                stack.enter_context(redirect(text))
        yield


def configure_logging(info_to_stdout: bool = True) -> None:
    """Show the log of rank 0, and of the local ranks that LOG_RANK lists."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        # Batch systems often set no locale, and a name with an accent must not end the job.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    env = os.environ
    rank = int(env.get("RANK", env.get("SLURM_PROCID", 0)))
    listed = env.get("LOG_RANK", "").replace(",", " ").split()
    if not all(word.isdecimal() for word in listed):
        raise UserError(f"LOG_RANK={env['LOG_RANK']} should list local ranks, as in LOG_RANK=0,3.")
    shown = rank == 0 or env.get("LOCAL_RANK", env.get("SLURM_LOCALID")) in listed
    # flash-linear-attention's log joins ours, or every rank would print its warnings.
    for name, level in ("titanlite", logging.INFO), ("fla", logging.WARNING):
        logger = logging.getLogger(name)
        logger.handlers = [h for h in logger.handlers if not isinstance(h, _Handler)]
        logger.addHandler(_Handler(info_to_stdout, f"[rank{rank}]:" if rank else ""))
        logger.setLevel(level if shown else logging.ERROR)
        logger.propagate = False


def report_error(error: UserError) -> int:
    """Print the error once, and return the exit status."""
    indented = textwrap.indent(str(error), " " * len("error: ")).lstrip()
    say_once(f"error: {indented}")
    return error.status


def say_once(message: str, topic: str | None = None) -> None:
    """Print to standard error, unless a rank on this node has printed this message or `topic`."""
    if _first_to_say(topic or message):
        with outliving_the_terminal():
            print(printable(message), file=sys.stderr, flush=True)


def _first_to_say(message: str) -> bool:
    env = os.environ
    if "TORCHELASTIC_ERROR_FILE" in env:
        job = Path(env["TORCHELASTIC_ERROR_FILE"]).parent.parent  # Each attempt has its own folder.
    elif "SLURM_STEP_NUM_TASKS" in env:
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
        step = ".".join(env.get(name, "0") for name in names)
        job = Path(tempfile.gettempdir(), f"titanlite-{step}")
    else:
        return True
    try:
        (job / hashlib.sha256(message.encode()).hexdigest()[:16]).mkdir(parents=True)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
