"""Finds runs, and reads each one's metrics as columns."""

import codecs
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from titanlite.errors import UserError
from titanlite.metrics import records
from titanlite.metrics.reading import Line, Lines, read_facts, read_launches, read_settings

COLUMNS = pa.schema(
    [
        *((name, pa.float64()) for name in ("step", "tokens", "loss", "grad_norm", "lr", "step_s")),
        *((name, pa.float64()) for name in ("tokens_per_s", "tflops", "mfu", "peak_memory_gib")),
        *((name, pa.float64()) for name in ("phase", "rows_passed_over")),
        *((name, pa.bool_()) for name in ("skipped", "warmup", "spike")),
    ]
)
READ_BYTES = 2**25
NOT_RUNS = re.compile(r"earlier|tb|wandb|step-\d+.*|\..*")
"""These folders are a part of a run, or hidden."""


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    facts: dict[str, Any]
    launches: list[Line]
    columns: dict[str, np.ndarray]
    """A value for each step. A number that is absent or not finite is NaN."""
    validations: dict[int, dict[str, float]]

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def seed(self) -> int:
        return self.settings.get("debug.seed", 0)

    @property
    def last_step(self) -> int:
        return int(self.columns["step"][-1])

    @property
    def is_finished(self) -> bool:
        return self.last_step >= self.settings.get("training.steps", 0)

    @property
    def has_diverged(self) -> bool:
        return bool(self.columns["skipped"][-1]) and not self.is_finished

    @property
    def earlier_data(self) -> list[Any]:
        """Return the sources of each launch that read others than the last one did."""
        read = [[s for s in each["data"]["sources"] if s["quota"]] for each in self.launches]
        return [each for each, _ in itertools.groupby(read)][:-1]

    @property
    def ranks(self) -> int:
        return len(self.facts.get("devices", [None]))

    def up_to(self, step: int, column: str) -> np.ndarray:
        return self.columns[column][: np.searchsorted(self.columns["step"], step, side="right")]


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """A folder gives itself and the runs anywhere below it."""
    found: dict[Path, Path] = {}
    for path in (each.parent if each.name == records.METRICS else each for each in paths):
        if not (runs := list(_runs_in(path, set()))):
            raise UserError(
                f"{path} has no {records.METRICS}, nor has a folder in it. Give a run's "
                "job.dump_folder, or a folder of runs."
            )
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _runs_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if not folder.is_dir() or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if any((folder / name).is_file() for name in (records.METRICS, records.RUN)):
        yield folder
    inside = [entry.name for entry in os.scandir(folder) if entry.is_dir()]
    for name in sorted(inside, key=_with_numbers_in_order):
        is_searched = not NOT_RUNS.fullmatch(name) or (folder / name / records.METRICS).exists()
        if is_searched and not (folder / name / records.REPLAY).exists():
            yield from _runs_in(folder / name, seen)


def _with_numbers_in_order(name: str) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", name)
    return [float(part) if number % 2 else part for number, part in enumerate(parts)]


def read_run(folder: Path) -> Run | None:
    """Return nothing if the run has not taken a step."""
    facts, file = read_facts(folder), folder / records.METRICS
    tables = []
    validations: dict[int, dict[str, float]] = {}
    options = pyarrow.json.ParseOptions(COLUMNS, unexpected_field_behavior="ignore")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=READ_BYTES * 2)
    try:
        for text in _whole_lines(file):
            tables.append(pyarrow.json.read_json(pa.BufferReader(text), reading, options))
            validations |= dict(_validations(text))
        if not tables:
            return None
        table = pa.concat_tables(tables)
        columns = {
            name: (column.fill_null(False) if column.type == pa.bool_() else column).to_numpy()
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        if np.isnan(columns["step"]).any():
            raise ValueError("a line has no step")
    except (ValueError, KeyError, TypeError) as error:
        with Lines(file) as lines:
            for _ in lines.from_byte(0):  # This names a line that is not a record.
                pass
        raise UserError(f"{file} is not a run's metrics: {error}.") from None
    if (wrong := np.flatnonzero(np.diff(columns["step"]) <= 0)).size:
        step = int(columns["step"][wrong[0] + 1])
        raise UserError(f"{file} has step {step} twice or out of order, so it is not one run.")
    return Run(folder, read_settings(folder), facts, read_launches(folder), columns, validations)


def _whole_lines(file: Path) -> Iterator[bytes]:
    """A last line that is cut off is still being written."""
    if not file.is_file():
        return
    with file.open("rb") as stream:
        while text := stream.read(READ_BYTES) + stream.readline():
            text = text.removeprefix(codecs.BOM_UTF8)
            if not text.endswith(b"\n"):
                last = text.rfind(b"\n") + 1
                try:
                    json.loads(text[last:])
                except ValueError:
                    text = text[:last]
            if text and not text.isspace():
                yield text


def _validations(text: bytes) -> Iterator[tuple[int, dict[str, float]]]:
    end = 0
    while (at := text.find(b'"validation_', end)) >= 0:
        end = text.find(b"\n", at) % (len(text) + 1)
        line = json.loads(text[text.rfind(b"\n", 0, at) + 1 : end])
        found = {
            key: math.nan if value is None else float(value)
            for key, value in line.items()
            if key.startswith("validation_")
        }
        if found:
            yield int(line["step"]), found
