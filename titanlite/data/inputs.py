"""Turns the files, folders and globs that a user names into a list with each file once."""

import dataclasses
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from titanlite.data.example_files import find_fields
from titanlite.data.formats import (
    BY_NAME,
    COLUMNAR_NAMES,
    DELIMITERS,
    JSON_NAMES,
    ReadOptions,
    named_format,
)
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
OF_SEVERAL_SPLITS = re.compile(r"dataset_dict\.json|.+-(test|validation)(-\d+-of-\d+)?\.arrow")
ABOUT_A_CORPUS = re.compile(r"(readme|licen[cs]e|notice|changelog)\.\w+", re.I)
FIRST_RELEASE_NAMES = re.compile(r"\.(txt|md|jsonl?|ndjson|parquet|npy|bin)(\.(gz|zstd?))?$", re.I)
LOSS_MASK = re.compile(r"labels?_mask.*\.npy")


def holds_shards(folder: Path) -> bool:
    """Return whether `prepare` has written here, finished or not. A copy may lack the hidden lock."""
    return (folder / LOCK).exists() or any(folder.glob(f"shard-*{SHARD_SUFFIX}"))


def is_named_as_tokens(file: Path, options: ReadOptions) -> bool:
    return named_format(file) in TOKEN_FORMATS and options.format in (None, BY_NAME)


def expand(name: str) -> list[Path]:
    """Return the path `name` if it exists, and otherwise the paths that it matches as a glob."""
    refuse_address("an input", name)
    name = os.path.expanduser(name)
    if not os.path.exists(name) and os.path.exists(f"{name}.idx"):
        name += ".bin"  # Megatron names its pairs without the extension.
    if os.path.exists(name):
        return [Path(name)]
    matches = sorted(_matches("", Path(name).parts))
    if name.endswith("/"):
        matches = list(filter(os.path.isdir, matches))
    if not matches:
        raise UserError(f"{name} matches no file. Paths are relative to {Path.cwd()}.")
    return [Path(match) for match in matches]


def _matches(root: str, parts: Sequence[str]) -> Iterator[str]:
    """A file or folder that exists is meant as it is written, even with brackets in its name."""
    first, *rest = parts
    if first == "**":
        pattern = os.path.join(glob.escape(root), "**/" if rest else "**")
        found = glob.glob(pattern, recursive=True) + ([""] if rest and not root else [])
    elif os.path.lexists(literal := os.path.join(root, first)):
        found = [literal]
    else:
        found = glob.glob(os.path.join(glob.escape(root), first))
    for path in found:
        yield from _matches(path, rest) if rest else [path]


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
    return list(dict.fromkeys(found)) if options.format == BY_NAME else each_once(found)


def with_records(files: list[Path]) -> list[Path]:
    """Leave out empty files and those that describe the data, unless there are no others."""
    return [f for f in files if f.stat().st_size and not ABOUT_A_CORPUS.fullmatch(f.name)] or files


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
        if masks := [file for file in files if LOSS_MASK.fullmatch(file.name)]:
            log.warning("Loss masks are not applied, such as %s.", masks[0])
        kept = [file for file in files if not BESIDE_TOKENS.fullmatch(file.name)]
        return [file for file in kept if not LOSS_MASK.fullmatch(file.name)] or kept
    if ".arrow" in names:
        return [file for file in files if not BESIDE_ARROW.fullmatch(file.name)] or files
    return files


def _in_folder(folder: Path, options: ReadOptions) -> list[Path]:
    files = sorted(_walk(folder, set()))
    if options.format == BY_NAME:
        return [file for file in files if FIRST_RELEASE_NAMES.search(file.name)]
    if split := next((file for file in files if OF_SEVERAL_SPLITS.fullmatch(file.name)), None):
        raise UserError(
            f"{split.parent} holds several splits of a dataset. Name the one to read by its folder, "
            "or with a glob."
        )
    files = _without_indexes(files)
    taken = _corpus_among(files, folder, options)
    if taken and (left_out := sorted(set(files) - set(taken))):
        if all(ABOUT_A_CORPUS.fullmatch(file.name) for file in taken):
            raise UserError(
                f"{folder} has no file of a known format but {taken[0].name}. Name the data, such "
                f"as {left_out[0].name}, by its path or with a glob."
            )
        log.warning(
            "%d file(s) in %s have no known format or no text, and are left out, such as %s.",
            len(left_out),
            folder,
            left_out[0].name,
        )
    return taken


def _corpus_among(files: list[Path], folder: Path, options: ReadOptions) -> list[Path]:
    text = [file for file in files if named_format(file) in TEXT_FORMATS]
    tables = {file for file in text if named_format(file) in TABLE_FORMATS}
    corpus = [f for f in text if f not in tables and not ABOUT_A_CORPUS.fullmatch(f.name)]
    if tokens := [file for file in files if named_format(file) in TOKEN_FORMATS]:
        for file in corpus:  # Writers of tokens leave settings, statistics and logs beside them.
            below = file.relative_to(folder).parts
            if file.suffix != ".json" and not {"logs", "tokenizer"}.intersection(below):
                raise UserError(
                    f"{folder} holds both tokens and text ({file.name}). Choose with a glob."
                )
        return tokens
    if corpus and tables:
        fields = options.example_fields or find_fields(with_records(corpus)[0], options)
        if fields:  # A table then belongs to the corpus if it holds examples too.
            options = dataclasses.replace(options, field=fields[0], skip_bad_lines=True)
    return [f for f in text if not (corpus and f in tables and lacks_text_column(f, options))]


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
