"""Turns the files, folders and globs that a user names into a sorted list of files."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from titanlite.errors import UserError, refuse_address

log = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
TEXT_FORMATS = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".parquet")
TOKEN_FORMATS = (".npy", ".bin")
MANIFEST = "manifest.json"
LOCK = ".prepare.lock"
SHARD_SUFFIX = ".tokens"


def holds_shards(folder: Path) -> bool:
    """Return whether `prepare` has written here, finished or not. A copy may lack the hidden lock."""
    return (folder / LOCK).exists() or any(folder.glob(f"shard-*{SHARD_SUFFIX}"))


def file_format(file: Path | str) -> str:
    """Return the lower-case extension, ignoring that of a compression: ".txt" for "a.TXT.gz"."""
    stem, extension = os.path.splitext(os.fspath(file).lower())
    return os.path.splitext(stem)[1] if extension in COMPRESSIONS else extension


def expand(name: str) -> list[Path]:
    """Return the path `name` if it exists, and otherwise the paths that it matches as a glob."""
    refuse_address("an input", name)
    name = os.path.expanduser(name)
    if not os.path.exists(name) and os.path.exists(f"{name}.idx"):
        name += ".bin"  # Megatron names its pairs without the extension.
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise UserError(f"{name} matches no file. Paths are relative to {Path.cwd()}.")
    return [Path(match) for match in matches]


def find_files(inputs: Sequence[str]) -> list[Path]:
    """List the files. A folder gives those of known formats, and a file or a glob gives any."""
    found: dict[Path, None] = {}
    for name in inputs:
        for path in expand(name):
            if not path.is_dir():
                found[path.with_suffix(".bin") if path.suffix == ".idx" else path] = None
            elif "**" not in name:  # A recursive glob has already matched the files it wants.
                found |= dict.fromkeys(_in_folder(path))
    if not found:
        formats = ", ".join(TEXT_FORMATS + TOKEN_FORMATS)
        raise UserError(
            f"{', '.join(inputs)} has no file of a known format ({formats}). To read other files "
            "as plain text, name them with a glob, such as 'src/**/*.py'."
        )
    return list(found)


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(_walk(folder, set()))
    known = [file for file in files if file_format(file) in TEXT_FORMATS + TOKEN_FORMATS]
    if any(file_format(file) in TOKEN_FORMATS for file in known):
        text = [file for file in known if file_format(file) in TEXT_FORMATS]
        if text:
            raise UserError(
                f"{folder} holds both tokens and text ({text[0].name}). Choose with a glob."
            )
    taken = set(known)
    if known and (others := [f for f in files if f not in taken and f.suffix != ".idx"]):
        log.warning(
            "%d file(s) in %s have no known format and are left out, such as %s.",
            len(others),
            folder,
            others[0].name,
        )
    return known


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files, except hidden ones and prepared shards. Links are followed, once each."""
    if folder.resolve() in seen or holds_shards(folder):
        return
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry, seen)
        else:
            yield entry
