"""Tells from a file's first bytes how to read it. Its name settles only what they leave open."""

import bz2
import contextlib
import csv
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from titanlite.errors import UserError

HEAD_BYTES, JUDGED_ROWS = 2**16, 16
BY_NAME = "by_name"
"""The format under which files are found and read as the first release did, by their extensions."""
COMPRESSION_NAMES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
JSON_NAMES = (".jsonl", ".ndjson", ".jsonlines", ".json")
DELIMITERS = {".csv": ",\t;|", ".tsv": "\t,;|"}
COLUMNAR_NAMES = (".parquet", ".arrow", ".feather")
FORMAT_KEY = "training.input_format (--input-format)"
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException)

COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08[\x00-\x1f]",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
BINARY_FORMATS = {
    "parquet": rb"PAR1[\x00-\x1f]",
    "arrow": rb"ARROW1\0\0",
    "arrow_stream": rb"\xff\xff\xff\xff...\0\x10\0\0\0",
    "tokens": rb"\x93NUMPY|LITPKDS\x01\0",
}
NOT_DATA = {
    "a tar archive. Unpack it, and name its files": rb".{257}ustar(\0|  \0)",
    "a zip, 7z or lz4 archive. Unpack it": rb"PK\x03\x04|7z\xbc\xaf\x27\x1c|\x04\x22\x4d\x18",
    "a Git LFS pointer, not the data. Run `git lfs pull`": (
        rb"(\xef\xbb\xbf)?version https://git-lfs\.\S+\s+(ext-.*)?oid "
    ),
    "a git-annex pointer, not the data. Run `git annex get`": rb"/annex/objects/\w+-s\d",
    "a PDF. Extract its text first": rb"%PDF-\d",
    "a web archive (WARC). Extract its text first": rb"WARC/\d\.\d+\r?\nWARC-",
}
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Text has white space and escapes.
JSON_LINE = re.compile(r'\s*(\{\s*".*\}|\[\s*\{\s*".*\])\s*')
COLUMN_NAME = re.compile(r" ?[^\W\d]\w*|[^\W\d][\w .:-]{0,40}|")


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    skip_bad_lines: bool = False
    format: str | None = None
    token_dtype: str | None = None
    example_fields: tuple[str, ...] = ()
    """If there are none, the files' first record says whether they hold examples."""
    packs: bool = False

    @property
    def of_text(self) -> tuple[object, ...]:
        """All that decides which documents a file gives. Stored signatures hash this."""
        given = [] if self.format in (None, BY_NAME) else [self.format]
        return (self.field, self.skip_bad_lines, *given)


class Kind(NamedTuple):
    format: str
    """"text", "json", "csv", "raw_tsv", or one of BINARY_FORMATS."""
    compression: str | None = None
    delimiter: str = ","
    is_guessed: bool = False
    """Whether the file's name suggests plain text, and its content something else."""

    def describe(self, field: str) -> str:
        column = f"the column {field!r} of"
        what = {
            "text": "plain text, one document a file",
            "json": f"the field {field!r} of JSON records",
            "csv": f"{column} a table with {self.delimiter!r} between columns",
            "raw_tsv": f"{column} a table with tabs and no quoting",
            "parquet": f"{column} Parquet",
        }.get(self.format, f"{column} Arrow")
        return f"{what} ({self.compression})" if self.compression else what


def named_format(file: Path | str) -> str:
    """Return the lower-case extension, ignoring that of a compression: ".txt" for "a.TXT.gz"."""
    path = Path(str(file).lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSION_NAMES else path.suffix


def matching(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, magic in signatures.items() if re.match(magic, head, re.S)), None)


def refuse_what_is_not_data(file: Path, head: bytes) -> None:
    if what := matching(NOT_DATA, head):
        raise UserError(f"{file} is {what}.")


@contextlib.contextmanager
def unpacked(file: Path, compression: str | None) -> Iterator[BinaryIO]:
    with file.open("rb") as raw:
        if compression in ("xz", "bzip2"):
            with (lzma if compression == "xz" else bz2).open(raw) as stream:
                yield stream
        elif compression:
            yield io.BufferedReader(pa.CompressedInputStream(raw, compression))
        else:
            yield raw


def read_failure(where: str, error: Exception) -> UserError:
    reason = getattr(error, "strerror", None) or str(error).rstrip(".")
    advice = "If the file is cut off, fetch it again."
    if "too much memory" in reason:
        advice = "Unpack it with `zstd -d --long=31`, or pack it without --long."
    return UserError(f"{where}: cannot read on: {reason}. {advice}")


def identify(file: Path, options: ReadOptions) -> Kind:
    """Return how to read `file`, or refuse it."""
    if file.match("shard-*.tokens"):
        raise UserError(f"{file} is a prepared shard. Train on its folder, {file.parent}.")
    if options.format == BY_NAME:
        return _by_name(file)
    compression, head = _head(file)
    refuse_what_is_not_data(file, head)
    binary = matching(BINARY_FORMATS, head)
    if compression and (inner := binary or matching(COMPRESSIONS, head)):
        raise UserError(f"{file} is {inner} inside {compression}. Unpack it first.")
    if binary:
        return Kind(binary)
    if named_format(file) in COLUMNAR_NAMES and not options.format:
        raise UserError(
            f"{file} is neither Parquet nor Arrow, whatever its name says. Fetch it again or, if "
            f"it is text, set {FORMAT_KEY}."
        )
    text = head.decode("utf-8-sig", errors="replace").lstrip()
    kind = _of_text(text, named_format(file), options)
    # In JSON, binary is a bad line, which may be skipped. So only its start is judged.
    judged = head[:4] if kind.format == "json" else head
    if options.format != "text" and len(CONTROL_BYTE.findall(judged)) > len(judged) / 10:
        raise UserError(
            f"{file}, line 1: this is not UTF-8 text, but UTF-16 or binary. Save text as UTF-8. "
            "End the name of a file of bare token ids in .bin."
        )
    return kind._replace(compression=compression)


def is_read_as_named(file: Path, kind: Kind) -> bool:
    return kind[:2] == _by_name(file)[:2]


def _head(file: Path) -> tuple[str | None, bytes]:
    try:
        with file.open("rb") as raw:
            start = raw.read(16)
        if not start and file.suffix.lower() in COMPRESSION_NAMES:
            raise OSError("the archive has no bytes")
        compression = matching(COMPRESSIONS, start)
        with unpacked(file, compression) as stream:
            return compression, stream.read(HEAD_BYTES)
    except READ_ERRORS as error:
        raise read_failure(f"{file}, line 1", error) from None


def _by_name(file: Path) -> Kind:
    compression = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}.get(file.suffix.lower())
    formats = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | {".parquet": "parquet"}
    return Kind(formats.get(named_format(file), "text"), compression)


def _of_text(text: str, name: str, options: ReadOptions) -> Kind:
    """`text` is the start of a file whose extension is `name`."""
    given = options.format
    if given in ("text", "raw_tsv"):
        return Kind(given, delimiter="\t")
    if given == "jsonl" or (not given and name in JSON_NAMES):
        return Kind("json")
    if not given and _is_json(text, options.field):
        return Kind("json", is_guessed=True)
    if delimiters := DELIMITERS.get(f".{given}" if given else name):
        headers = {each: _first_rows(text, each)[0] for each in delimiters}
        fitting = (each for each in delimiters if _has_column(headers[each], options.field))
        return Kind("csv", delimiter=next(fitting, delimiters[0]))
    for delimiter in DELIMITERS[".csv"]:
        if _is_table(text, delimiter, options.field):
            return Kind("csv", delimiter=delimiter, is_guessed=True)
    return Kind("text")


def _is_json(text: str, field: str) -> bool:
    """Return whether the text is an array of records, or most of its first lines are records."""
    if re.match(r'\[\s*(\{\s*"|"[^"\n]*",\s*")', text):
        return True
    if re.match(r'\{\s*\n\s*"', text):  # Without the field, it is a config or a notebook.
        return f'"{field}"'.lower() in text.lower()
    lines = [line for line in text.split("\n", JUDGED_ROWS)[:JUDGED_ROWS] if line.strip()]
    if len(lines) <= 2 and _is_cut_short(text):
        return bool(re.match(r'\{\s*"[^"]*"\s*:', text))
    return sum(bool(JSON_LINE.fullmatch(line)) for line in lines) > len(lines) / 2


def _is_table(text: str, delimiter: str, field: str) -> bool:
    """Return whether the first line is names of columns, and most of the next rows fit it."""
    for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_NONE:
        header, *rows = _first_rows(text, delimiter, quoting)
        if len(header) < 2 or not all(map(COLUMN_NAME.fullmatch, header)):
            return False
        has_field, fitting = _has_column(header, field), sum(len(r) == len(header) for r in rows)
        if fitting > len(rows) / 2 and (has_field or fitting >= 2):
            return True
        if has_field and len(rows) <= 2 and _is_cut_short(text):
            return True
    return False


def _is_cut_short(head: str) -> bool:
    return len(head.encode()) > HEAD_BYTES // 2


def _has_column(header: list[str], field: str) -> bool:
    return field.lower() in (column.strip().lower() for column in header)


def _first_rows(text: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, quoting=quoting)
    return list(itertools.islice(filter(None, rows), JUDGED_ROWS)) or [[]]
