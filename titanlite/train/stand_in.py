"""Notices a run that was made under a registered family, whose name now means a built-in one."""

import contextlib
from pathlib import Path

from titanlite import plugins
from titanlite.checkpoint.weights import IS_BUILT_IN
from titanlite.errors import UserError
from titanlite.metrics import records
from titanlite.metrics.reading import read_facts, read_settings
from titanlite.models import FAMILIES


def stand_in_problem(run: Path, name: str) -> str | None:
    """Say so if `name` is the family of the run in that folder, and no longer means the same."""
    family = FAMILIES.get(name.lower())
    if family is None or not family.yields:
        return None
    with contextlib.suppress(UserError):  # Then it is not a run of ours.
        facts, used = read_facts(run), str(read_settings(run).get("model.name"))
        if facts and used.lower() == family.name and not facts.get(IS_BUILT_IN):
            return (
                f"{run} was made under a family {family.name!r} that a program had registered, and "
                "the built-in one may differ from it. Register it with titanlite.register_family, "
                f"in a file that --plugin names.{plugins.advice(run / records.RUN)}"
            )
    return None
