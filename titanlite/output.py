"""Logging and error messages, each shown once although many ranks run the same code."""

import hashlib
import io
import logging
import os
import sys
import tempfile
import textwrap
from pathlib import Path

from titanlite.errors import UserError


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
        stream.write(f"{self.prefix}{text}\n")
        stream.flush()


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
    logger = logging.getLogger("titanlite")
    logger.handlers = [h for h in logger.handlers if not isinstance(h, _Handler)]
    logger.addHandler(_Handler(info_to_stdout, f"[rank{rank}]:" if rank else ""))
    logger.setLevel(logging.INFO if shown else logging.ERROR)
    logger.propagate = False


def report_error(error: UserError) -> int:
    """Print the error once, and return the exit status."""
    indented = textwrap.indent(str(error), " " * len("error: ")).lstrip()
    say_once(f"error: {indented}")
    return error.status


def say_once(message: str, topic: str | None = None) -> None:
    """Print to standard error, unless a rank on this node has printed this message or `topic`."""
    if _first_to_say(topic or message):
        print(message, file=sys.stderr, flush=True)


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
