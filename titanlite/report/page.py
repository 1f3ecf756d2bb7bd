"""Writes the report as one HTML file, with its data and Plotly inside it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from titanlite.errors import UserError
from titanlite.files import write_atomically
from titanlite.report.curves import bucket_width, curves_of, packed
from titanlite.report.heat_maps import heat_maps_of
from titanlite.report.runs import Run
from titanlite.report.summary import Summary
from titanlite.report.tables import tables_of

HERE = Path(__file__).parent
SPIKES_IN_TABLE = 50


def write_page(summary: Summary, runs: Sequence[Run], baseline: Run, file: Path) -> None:
    by_name, width = {run.name: run for run in runs}, bucket_width(runs)
    listed = [_of_run(each, by_name[each["folder"]], width, len(runs)) for each in summary["runs"]]
    data = {
        "groups": [group["label"] for group in summary["groups"]],
        "runs": listed,
        "baseline": [each["folder"] for each in listed].index(baseline.name),
        "width": width,
    }
    template = jinja2.Template((HERE / "page.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        summary=summary,
        tables=tables_of(summary, SPIKES_IN_TABLE),
        # No text of a user's can end the element that this is in.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        **{kind: (HERE / f"page.{kind}").read_text("utf-8") for kind in ("css", "js")},
        plotly=get_plotlyjs(),
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, page.encode("utf-8", "backslashreplace").decode())
    except OSError as error:
        raise UserError(
            f"cannot write --html {file}: {error.strerror}. Name another file."
        ) from None


def _of_run(summed_up: dict[str, Any], run: Run, width: int, runs: int) -> dict[str, Any]:
    spikes = {
        key: packed(
            [float("nan") if each[key] is None else each[key] for each in summed_up["spikes"]]
        )
        for key in ("step", "loss", "grad_norm")
    }
    return {
        **{key: summed_up[key] for key in ("folder", "group", "seed")},
        "marks": {kind: packed(steps) for kind, steps in summed_up["marks"].items()},
        "spikes": spikes,
        **curves_of(run, width),
        **heat_maps_of(run, runs),
    }
