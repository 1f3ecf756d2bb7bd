"""Reads the runs, and prints or writes their report."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from titanlite.errors import UserError
from titanlite.report.events import Events, events_of
from titanlite.report.groups import group_runs
from titanlite.report.runs import Run, find_runs, read_run
from titanlite.report.summary import summarise
from titanlite.report.tables import as_text

log = logging.getLogger(__name__)

READERS = 4


def report_command(
    paths: Sequence[Path], baseline: Path | None, as_json: bool, html: Path | None
) -> None:
    if html and html.exists() and not (html.is_file() and html.suffix.lower() in (".html", ".htm")):
        raise UserError(
            f"--html {html} would replace something that is no page. Name a .html file."
        )
    folders = find_runs([*paths, *filter(None, [baseline])])
    with ThreadPoolExecutor(READERS) as pool:
        read = dict(zip(folders, pool.map(_read, folders), strict=True))
    runs = [each[0] for each in read.values() if each]
    if not runs:
        raise UserError(f"no step has been taken in {', '.join(map(str, paths))}. Try again later.")
    first = _baseline(runs, baseline) if baseline else runs[0]
    groups = group_runs(runs)
    summary = summarise(
        groups,
        next(group for group in groups if any(run is first for run in group.runs)),
        {run.name: events for run, events in filter(None, read.values())},
        [f"{folder} has not taken a step." for folder, each in read.items() if each is None],
    )
    print(json.dumps(summary, indent=1, default=str) if as_json else "\n".join(as_text(summary)))
    if html:
        from titanlite.report.page import write_page

        write_page(summary, runs, first, html)
        log.info("Wrote %s.", html)


def _read(folder: Path) -> tuple[Run, Events] | None:
    run = read_run(folder)
    return (run, events_of(run)) if run else None


def _baseline(runs: Sequence[Run], folder: Path) -> Run:
    """A folder of runs stands for its first."""
    named = find_runs([folder])[0].resolve()
    if found := next((run for run in runs if run.folder.resolve() == named), None):
        return found
    raise UserError(f"--baseline {folder} has not taken a step. Name another run.")
