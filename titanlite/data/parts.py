"""Splits the preparing of a corpus between machines, and checks that the parts belong together."""

import collections
import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from titanlite.data import manifest
from titanlite.data.formats import ReadOptions
from titanlite.data.identity import digest
from titanlite.data.inputs import MANIFEST, holds_shards
from titanlite.errors import UserError

log = logging.getLogger(__name__)

NAME = re.compile(r"part-(\d+)-of-(\d+)")
REMEDY = "Prepare every part again, from the same inputs and options, into an empty folder."


class Part(NamedTuple):
    number: int
    parts: int
    inputs: str | None
    """A digest of all the parts' files. The first release's parts have none."""

    @property
    def name(self) -> str:
        return _name(self.number, self.parts)


def cut(files: list[Path], options: ReadOptions, which: str) -> tuple[Part, list[Path]]:
    """Return the part that `which`, as in 0/4, names, and its files."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", which)
    number, parts = map(int, match.groups()) if match else (0, 0)
    if not number < parts <= len(files):
        raise UserError(
            f"--part {which} should be I/N, with 0 <= I < N <= {len(files)}, the number of input files."
        )
    root = os.path.commonpath([file.absolute().parent for file in files])  # Mounts may differ.
    listing = [(os.path.relpath(file, root), _content(file)) for file in files]
    own = files[number * len(files) // parts : (number + 1) * len(files) // parts]
    return Part(number, parts, digest(listing, options.of_text)), own


def check_siblings(out: Path, part: Part) -> None:
    """Refuse to add a part to others that it could not be trained with."""
    for file in sorted(out.glob(f"part-*-of-*/{MANIFEST}")):
        other = _part_in(file.parent, manifest.read(file.parent))
        if other and other.parts != part.parts:
            raise UserError(f"{file.parent} is of a split into {other.parts} parts. {REMEDY}")
        if other and other.inputs not in (None, part.inputs):
            raise UserError(
                f"{file.parent} was cut from other files, or read with other options. {REMEDY}"
            )


def prepared_folders(path: Path) -> list[Path]:
    """Return the folders of shards at `path`: itself, or the parts that several machines wrote."""
    folder = path.parent if path.name == MANIFEST else path
    if not folder.is_dir():
        return []
    if holds_shards(folder):
        return [folder]
    matches = (NAME.fullmatch(part.name) for part in folder.glob("part-*-of-*/"))
    totals = {int(match[2]) for match in matches if match}
    if len(totals) > 1:
        raise UserError(f"{folder} mixes splits into {sorted(totals)} parts. Delete all but one.")
    return [_finished(folder, number, total) for total in totals for number in range(total)]


def check_together(manifests: dict[Path, dict[str, Any]], are_named: bool) -> None:
    """Refuse parts that repeat or lack some of their corpus, unless each was asked for by name."""
    parts = {f: part for f, found in manifests.items() if (part := _part_in(f, found))}
    proved = {f.parent: part.inputs for f, part in parts.items() if part.inputs}
    corpora: dict[object, dict[int, Path]] = collections.defaultdict(dict)
    for folder, part in parts.items():
        corpus = proved.get(folder.parent) or folder.parent
        if part.inputs not in (None, corpus):
            raise UserError(f"{folder} and another part were cut from different files. {REMEDY}")
        if other := next(
            (f for f in corpora[corpus].values() if parts[f].parts != part.parts), None
        ):
            raise UserError(f"{other} and {folder} are of two splits of one corpus. Name one.")
        first = corpora[corpus].setdefault(part.number, folder)
        if first != folder:
            raise UserError(f"{first} and {folder} are both part {part.number}. Remove the copy.")
    for present in corpora.values():
        folder = min(present.values())
        total = parts[folder].parts
        if absent := [number for number in range(total) if number not in present]:
            if not are_named:
                for number in absent:
                    _finished(folder.parent, number, total)
            log.warning(
                "Only %d of the %d parts in %s are read.", len(present), total, folder.parent
            )
    if old := [folder for folder, part in parts.items() if not part.inputs and part.parts > 1]:
        log.warning("%s is too old to prove that all parts were cut from the same files.", old[0])


def _name(number: int, parts: int) -> str:
    return f"part-{number:05d}-of-{parts:05d}"


def _finished(out: Path, number: int, parts: int) -> Path:
    folder = out / _name(number, parts)
    if not (folder / MANIFEST).exists():
        raise UserError(
            f"{folder} is missing or unfinished. Prepare it with --part {number}/{parts}."
        )
    return folder


def _part_in(folder: Path, contents: dict[str, Any]) -> Part | None:
    if "part" in contents:
        return Part(**contents["part"])
    match = NAME.fullmatch(folder.name)
    return Part(int(match[1]), int(match[2]), None) if match else None


def _content(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            head, size = stream.read(4096), os.fstat(stream.fileno()).st_size
            stream.seek(max(0, size - 4096))
            return digest(size, head, stream.read())
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check the path.") from None
