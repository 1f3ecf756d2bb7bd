"""Repeats a call to the Hub that failed for a passing reason.

The Hub's client repeats some of its requests itself. Which ones depends on its version.
"""

import contextlib
import email.utils
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
WAITS = (0.5, 1, 2, 4, 8, 16, 32)
RETRIES_WITH_NO_NETWORK = 2
LONGEST_WAIT = 330
"""The Hub counts requests over five minutes."""


def retrying(call: Callable[[], T]) -> T:
    for retries, wait in enumerate(WAITS):
        try:
            return call()
        except Exception as error:
            if (passing := _passing(error, retries)) is None:
                raise
            reason, asked = passing
        seconds = min(max(wait, asked), LONGEST_WAIT)
        log.warning("The Hugging Face Hub %s. Trying again in %.3g s.", reason, seconds)
        time.sleep(seconds)
    return call()


def _passing(error: BaseException, retries: int) -> tuple[str, float] | None:
    """If the failure may pass, describe it, with the seconds that the Hub asks to be left alone."""
    for cause in _causes(error):
        if (response := getattr(cause, "response", None)) is not None:
            status = response.status_code
            if status not in (408, 429) and status < 500:
                return None
            return f"answered {status}", _asked_wait(response.headers)
        # The client's versions use different HTTP libraries, whose errors have the same names.
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & {"ConnectError", "ConnectTimeout"}:
            return ("cannot be reached", 0) if retries < RETRIES_WITH_NO_NETWORK else None
        if kinds & {"NetworkError", "TimeoutException", "RemoteProtocolError"}:
            return "did not finish its answer", 0
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _asked_wait(headers: Mapping[str, str]) -> float:
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(after).timestamp() - time.time()
    used_up = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(used_up[1]) + 1 if used_up else 0
