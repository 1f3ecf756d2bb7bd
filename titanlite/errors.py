"""Errors that are the user's to act on. The command line prints them without a traceback."""

import difflib
import os
import re
from collections.abc import Iterable

INTERRUPTED = 130
"""The exit status after a Ctrl-C that did not wait."""


class UserError(Exception):
    """A mistake in a config, a file or the machine's set-up. The message names the remedy."""

    status = 2


class RunFailure(UserError):
    """A run that started well cannot go on, for a reason that the message explains."""

    status = 1


def refuse_address(what: str, path: str) -> None:
    """A path would take `s3://bucket/run` for a local folder named `s3:`."""
    if re.match(r"\s*[A-Za-z][\w+.-]*://", path):
        raise UserError(
            f"{what} is the address {path}, and titanlite takes only paths here. Mount or copy it, "
            "and give that path."
        )


def refuse_unknown_home(what: str, path: str) -> None:
    """`~data` is a slip for `~/data` more often than it is the home of a user named data."""
    if os.path.expanduser(os.path.normpath(path)).startswith("~"):
        raise UserError(
            f"{what} is {path}, and there is no such home folder. Begin it with ~/ for your own, "
            "or give an absolute path."
        )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def gist(error: BaseException) -> str:
    """Sum up an exception in one line. A compiler's message starts with code and ends with why."""
    while inner := getattr(error, "inner_exception", None):  # Unwrap torch.compile's error.
        error = inner
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if lines[0].startswith("at ") else lines[0]
    return f"{type(error).__name__}: {line[:200].rstrip('.')}"
