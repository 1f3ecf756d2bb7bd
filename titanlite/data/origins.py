"""Which files a folder's tokens were made from, and where a run of tokens lies in them."""

import bisect
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.files import write_atomically

INPUTS = "inputs.json"
FORMAT_VERSION = 1


class Place(NamedTuple):
    file: str
    unit: str
    """"token", "example", or a plug-in's "row"."""
    start: int
    """It counts from 0, within the file."""
    size: int


def write_inputs(folder: Path, files: Sequence[Path], sizes: Sequence[int]) -> None:
    """`sizes` are the tokens, or the examples, that each file gave."""
    listed = {"format_version": FORMAT_VERSION, "files": list(map(str, files)), "sizes": sizes}
    write_atomically(folder / INPUTS, json.dumps(listed))


def places_in(folder: Path, unit: str, start: int, size: int) -> Iterator[Place]:
    """`start` counts over all of the folder."""
    files, starts = _inputs(folder, (folder / INPUTS).stat().st_mtime_ns)
    while size:
        number = bisect.bisect_right(starts, start) - 1
        taken = min(size, starts[number + 1] - start)
        yield Place(files[number], unit, start - starts[number], taken)
        start, size = start + taken, size - taken


@functools.lru_cache(maxsize=1024)
def _inputs(folder: Path, version: int) -> tuple[list[str], list[int]]:
    listed = read_json(folder / INPUTS)
    if listed.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder / INPUTS} was written by a newer titanlite. Upgrade this one.")
    return listed["files"], [0, *itertools.accumulate(listed["sizes"])]
