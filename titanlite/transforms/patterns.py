"""Settings that pick modules by name."""

import re
from collections.abc import Callable, Iterable

from titanlite.errors import UserError


def kinds(names: Iterable[str]) -> str:
    """List the names without their layers, each once."""
    return ", ".join(dict.fromkeys(re.sub(r"^layers\.\d+\.", "", name) for name in names))


def check_patterns(
    key: str, patterns: Iterable[str], names: Iterable[str], matches: Callable[[str, str], bool]
) -> None:
    names = list(names)
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            raise UserError(
                f"{key} has {pattern!r}, which matches nothing. It could match {kinds(names)}."
            )
