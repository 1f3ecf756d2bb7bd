"""Turns the files, folders and globs that a user names into a list with each file once."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from titanlite.data.formats import COLUMNAR_NAMES, DELIMITERS, JSON_NAMES, ReadOptions, named_format
from titanlite.data.readers import lacks_text_column
from titanlite.errors import UserError, refuse_address

log = logging.getLogger(__name__)

TABLE_FORMATS = (*DELIMITERS, ".arrow", ".feather")
"""A corpus of another format often has such files beside it, which describe it."""
TEXT_FORMATS = (".txt", ".md", *JSON_NAMES, *DELIMITERS, *COLUMNAR_NAMES)
TOKEN_FORMATS = (".npy", ".bin", ".ds")
MANIFEST = "manifest.json"
LOCK = ".prepare.lock"
SHARD_SUFFIX = ".tokens"
BESIDE_TOKENS = re.compile(r".*\.(idx|csv\.gz|ds\.(index|loss|metadata))|(\d+\.)?index\.json", re.I)
"""The indexes that Megatron, Dolma, datatrove and litdata write."""
BESIDE_ARROW = re.compile(r"(state|dataset_info)\.json|cache-\w+\.arrow")
"""What Hugging Face's `datasets` keeps with a saved dataset."""
LOSS_MASK = re.compile(r"labels?_mask.*\.npy")


def holds_shards(folder: Path) -> bool:
    """Return whether `prepare` has written here, finished or not. A copy may lack the hidden lock."""
    return (folder / LOCK).exists() or any(folder.glob(f"shard-*{SHARD_SUFFIX}"))


def is_named_as_tokens(file: Path, options: ReadOptions) -> bool:
    return named_format(file) in TOKEN_FORMATS and not options.format


def expand(name: str) -> list[Path]:
    """Return the path `name` if it exists, and otherwise the paths that it matches as a glob."""
    refuse_address("an input", name)
    name = os.path.expanduser(name)
    if not os.path.exists(name) and os.path.exists(f"{name}.idx"):
        name += ".bin"  # Megatron names its pairs without the extension.
    if os.path.exists(name):
        return [Path(name)]
    # A folder that exists is meant as it is written, even with brackets in its name.
    root = next((folder for folder in Path(name).parents if os.path.isdir(folder)), Path())
    pattern = str(Path(name).relative_to(root)) + ("/" if name.endswith("/") else "")
    matches = sorted(glob.glob(os.path.join(glob.escape(str(root)), pattern), recursive=True))
    if not matches:
        raise UserError(f"{name} matches no file. Paths are relative to {Path.cwd()}.")
    return [Path(match) for match in matches]


def find_files(inputs: Sequence[str], options: ReadOptions) -> list[Path]:
    """List the files. A folder gives those of known formats, and a file or a glob gives any."""
    found: list[Path] = []
    for name in inputs:
        matched = []
        for path in expand(name):
            if not path.is_dir():
                matched.append(path.with_suffix(".bin") if path.suffix == ".idx" else path)
            elif "**" not in name:  # A recursive glob has already matched the files it wants.
                matched += _in_folder(path, options)
        found += _without_indexes(list(dict.fromkeys(matched)))
    if not found:
        formats = ", ".join(TEXT_FORMATS + TOKEN_FORMATS)
        raise UserError(
            f"{', '.join(inputs)} has no file of a known format ({formats}). To read other files, "
            "name them with a glob, such as 'src/**/*.py'."
        )
    shards = (f for f in found if f.match(f"shard-*{SHARD_SUFFIX}"))
    if shard := next(shards, None):
        raise UserError(f"{shard} is a prepared shard. Train on its folder, {shard.parent}.")
    return each_once(found)


def each_once(paths: Iterable[Path]) -> list[Path]:
    """Drop the later names of a file or folder that has several, by links or by spelling."""
    first: dict[object, Path] = {}
    repeats = []
    for path in paths:
        try:
            stat = path.stat()
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
        # Some network file systems number no files, and others reuse numbers.
        key = (stat.st_dev, stat.st_ino or path.resolve(), stat.st_size, stat.st_mtime_ns)
        if first.setdefault(key, path) != path:
            repeats.append(f"{path} is {first[key]}")
    if repeats:
        log.warning("%d input(s) have two names, and are read once: %s.", len(repeats), repeats[0])
    return list(first.values())


def _without_indexes(files: list[Path]) -> list[Path]:
    names = set(map(named_format, files))
    if names.intersection(TOKEN_FORMATS):
        return [file for file in files if not BESIDE_TOKENS.fullmatch(file.name)]
    if ".arrow" in names:
        return [file for file in files if not BESIDE_ARROW.fullmatch(file.name)] or files
    return files


def _in_folder(folder: Path, options: ReadOptions) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        raise UserError(f"{folder} holds a dataset's splits. Name one, such as {folder / 'train'}.")
    files = _without_indexes(sorted(_walk(folder, set())))
    tokens = [file for file in files if named_format(file) in TOKEN_FORMATS]
    text = [file for file in files if named_format(file) in TEXT_FORMATS]
    tables = [file for file in text if named_format(file) in TABLE_FORMATS]
    others = sorted(set(text) - set(tables))
    if tokens:
        if corpus := [file for file in others if file.stem.lower() != "readme"]:
            raise UserError(
                f"{folder} holds both tokens and text ({corpus[0].name}). Choose with a glob."
            )
        taken = [file for file in tokens if not LOSS_MASK.fullmatch(file.name)]
    elif any(file.stem.lower() != "readme" for file in others):
        taken = sorted(others + [file for file in tables if not lacks_text_column(file, options)])
    else:
        taken = text
    if taken and (left_out := sorted(set(files) - set(taken))):
        log.warning(
            "%d file(s) in %s have no known format or no text, and are left out, such as %s.",
            len(left_out),
            folder,
            left_out[0].name,
        )
    return taken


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
