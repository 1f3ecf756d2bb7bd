"""The one exception that is the user's to fix. The command line prints it without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a config, a file or the machine's set-up. The message names the remedy."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known words nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""
