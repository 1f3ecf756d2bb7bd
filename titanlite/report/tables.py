"""The report's tables, as plain text in cells, and their layout for a terminal."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.cells import cell_len

from titanlite.output import printable
from titanlite.report.events import highest
from titanlite.report.summary import Summary

SPIKES_SHOWN = 10


class Table(NamedTuple):
    title: str
    rows: list[list[str]]
    """The first has the headings."""
    note: str = ""
    is_headline: bool = False
    """On the page, such a table comes before the curves."""


def tables_of(summary: Summary, spikes_shown: int = SPIKES_SHOWN) -> list[Table]:
    found = [
        _groups(summary),
        _gaps(summary),
        _spikes(summary, spikes_shown),
        _other_metrics(summary),
    ]
    return [table for table in found if len(table.rows) > 1]


def as_text(summary: Summary) -> Iterator[str]:
    differing = ", ".join(summary["settings_that_differ"]) or "none but the seed"
    runs, groups = len(summary["runs"]), len(summary["groups"])
    yield f"{runs} run(s) in {groups} group(s). Settings that differ: {differing}."
    for title, rows, note, _ in tables_of(summary):
        cells = [[_on_one_line(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        yield f"\n{title}"
        for row in cells:
            padded = (
                cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True)
            )
            yield f"  {'  '.join(padded)}".rstrip()
        yield from [f"  {note}"] * bool(note)
    if summary["notes"]:
        yield ""
    yield from map(_on_one_line, summary["notes"])


def _on_one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _spread(found: dict[str, Any] | None) -> str:
    if found is None:
        return "-"
    if found["mean"] is None:
        return "not finite"
    deviation = "" if found["deviation"] is None else f" +- {found['deviation']:.4f}"
    return f"{found['mean']:.4f}{deviation}"


def _when_validated(group: dict[str, Any]) -> str:
    step = group["validation_step"]
    return "" if step in (None, group["step"]) else f" at step {step:,}"


def _groups(summary: Summary) -> Table:
    heads = [
        "group",
        "settings",
        "seeds",
        "step",
        "tokens",
        "loss",
        "validation",
        "tokens/s",
        "GiB",
    ]
    rows = [
        [
            str(number),
            group["label"],
            str(len(group["seeds"])),
            f"{group['step']:,}{'' if group['finished'] else ', unfinished'}",
            _number(group["tokens"], ","),
            _spread(group["metrics"]["loss"]),
            _spread(group["metrics"].get("validation_loss")) + _when_validated(group),
            _number(group["tokens_per_s"], ",.0f"),
            _number(group["peak_memory_gib"], ".1f"),
        ]
        for number, group in enumerate(summary["groups"], 1)
    ]
    note = "Means +- deviations over seeds. The loss is of the last steps. Speed and memory are a device's."
    return Table("Groups", [heads, *rows], note, is_headline=True)


def _gaps(summary: Summary) -> Table:
    rows = [
        [
            str(n),
            gap["verdict"],
            _number(gap["gap"], "+.4f"),
            _number(gap["noise"], ".4f"),
            gap["metric"],
        ]
        for n, group in enumerate(summary["groups"], 1)
        if (gap := group["gap"])
    ]
    note = "The noise is half the width of the gap's 95% interval."
    return Table(
        f"Gaps from group {summary['baseline'] + 1}",
        [["group", "verdict", "gap", "noise", "in"], *rows],
        note,
        is_headline=True,
    )


def _other_metrics(summary: Summary) -> Table:
    groups = summary["groups"]
    names = dict.fromkeys(name for group in groups for name in group["metrics"] if "/" in name)
    rows = [
        [
            *reversed(name.removeprefix("validation_").split("/", 1)),
            str(n),
            _spread(group["metrics"][name]),
        ]
        for name in names
        for n, group in enumerate(groups, 1)
        if name in group["metrics"]
    ]
    return Table("Validation sets and tasks", [["name", "metric", "group", "value"], *rows])


def _spikes(summary: Summary, most: int) -> Table:
    rows, hidden = [], 0
    for run in summary["runs"]:
        known = [
            {k: math.nan if v is None and "loss" in k else v for k, v in s.items()}
            for s in run["spikes"]
        ]
        hidden += max(0, len(known) - most)
        rows += [[run["folder"], *_of_spike(spike)] for spike in highest(known, most)]
    heads = ["run", "step", "loss", "usual", "grad_norm", "source", "layer", "worst row"]
    return Table(
        "Spikes", [heads, *rows], f"--json has {hidden:,} lower ones too." if hidden else ""
    )


def _of_spike(spike: dict[str, Any]) -> list[str]:
    layer = spike["layer"] or "-"
    if "statistic" in spike:
        size = "not finite" if spike["ratio"] is None else f"x{spike['ratio']:.3g}"
        layer += f" ({spike['statistic']} {size})"
    return [
        f"{spike['step']}{', skipped' if spike['skipped'] else ''}",
        f"{spike['loss']:.3f}",
        f"{spike['usual_loss']:.3f}",
        _number(spike["grad_norm"], ".3g"),
        spike["source"] or "-",
        layer,
        str(spike["worst_rows"][0]["row"]) if "worst_rows" in spike else "-",
    ]
