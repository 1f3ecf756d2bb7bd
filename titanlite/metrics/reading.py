"""Reads a run's records, which it may still be writing. Nothing that they name is imported."""

import contextlib
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from titanlite.config import keys
from titanlite.config.load import read_json, read_text
from titanlite.errors import UserError
from titanlite.metrics import records

Line = dict[str, Any]


def read_facts(folder: Path) -> dict[str, Any]:
    """Return run.json, or nothing if the folder has none."""
    facts = read_json(folder / records.RUN) if (folder / records.RUN).exists() else {}
    if facts.get("format_version", 1) > records.FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer titanlite. Upgrade this one.")
    return facts


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the config of the run's last launch, under dotted keys."""
    file = records.config_file(folder)
    try:
        return keys.flatten(tomllib.loads(read_text(file))) if file.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file}: not valid TOML: {error}.") from None


def read_launches(folder: Path) -> list[Line]:
    """The first release recorded none."""
    with Lines(folder / records.LAUNCHES) as lines:
        return list(lines.from_byte(0))


class Lines(contextlib.ExitStack):
    """A file with a line for some steps, in their order. One that is missing has no lines."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.file = file
        self.stream: BinaryIO | None = (
            self.enter_context(file.open("rb")) if file.is_file() else None
        )
        self.size = file.stat().st_size if self.stream else 0

    def from_byte(self, start: int) -> Iterator[Line]:
        """Yield the lines that begin there or later."""
        if self.stream is None:
            return
        self.stream.seek(max(0, start - 1))
        if start:
            self.stream.readline()
        at = self.stream.tell()
        while text := self.stream.readline():
            before, at = at, self.stream.tell()
            if (line := self._parsed(text, before)) is not None:
                yield line
                self.stream.seek(at)

    def from_step(self, step: int) -> Iterator[Line]:
        """Yield the lines from that step on, without reading those before it."""
        low, high = 0, self.size
        while low < high:
            middle = (low + high) // 2
            line = next(self.from_byte(middle), None)
            low, high = (middle + 1, high) if line and line["step"] < step else (low, middle)
        return self.from_byte(low)

    def of_step(self, step: int) -> Line | None:
        line = next(self.from_step(step), None)
        return line if line and line["step"] == step else None

    def _parsed(self, text: bytes, at: int) -> Line | None:
        try:
            line = json.loads(text)
            line["step"] = int(line["step"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            # A last line with no end is still being written.
            if not text.endswith(b"\n") or not text.decode("utf-8-sig", "replace").strip():
                return None
            assert self.stream is not None
            self.stream.seek(0)
            number = self.stream.read(at).count(b"\n") + 1
            raise UserError(
                f"{self.file}, line {number}: not a step's record. Remove that line."
            ) from None
        return line
