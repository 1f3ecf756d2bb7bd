"""Reads one column of a table: CSV, TSV, Parquet or Arrow."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from titanlite.data.formats import FORMAT_KEY, Kind, ReadOptions
from titanlite.errors import UserError

END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
RAW_TSV_HINT = f'If quotes in this file are only text, set {FORMAT_KEY} to "raw_tsv".'


class BadRecord(Exception):
    """One record is wrong, and those after it can still be read."""


class MissingColumn(UserError):
    pass


def find_field(names: Collection[str], field: str) -> str:
    if field in names:
        return field
    if len(alike := [name for name in names if name.strip().lower() == field.lower()]) == 1:
        return alike[0]
    shown = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
    raise BadRecord(
        f"there is no field {field!r}, only {shown} (--text-field or training.text_field chooses "
        "another, and example_fields names prompts and their answers)"
    )


def delimited_values(
    file: Path, stream: BinaryIO, kind: Kind, options: ReadOptions, limit: int
) -> Iterator[tuple[int, str | BadRecord]]:
    """Yield each row's first line and its value. A field may have `limit` characters."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    # Bytes that are not UTF-8 pass as surrogates, so that they spoil only their own row.
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    lines = (line.replace("\r\n", "\n") for line in iter(lambda: text.readline(2 * limit), ""))
    quoting: Any = csv.QUOTE_NONE if kind.format == "raw_tsv" else csv.QUOTE_MINIMAL
    rows = csv.reader(lines, delimiter=kind.delimiter, quoting=quoting, strict=True)
    may_be_raw = kind.format == "csv" and kind.delimiter == "\t"
    header: list[str] = []
    line, column = 1, 0
    try:
        for row in rows:
            if len(row) <= 1 and not "".join(row).strip():
                pass
            elif not header:
                header, column = row, row.index(_column(file, row, options.field))
            elif may_be_raw and not options.format and _is_several_rows(row, len(header)):
                raise UserError(
                    f"{file}, line {line}: quotes join several lines that look like rows. If that "
                    f'is meant, set {FORMAT_KEY} to "tsv". {RAW_TSV_HINT}'
                )
            elif len(row) != len(header):
                yield line, BadRecord(f"{len(row)} column(s), where the header has {len(header)}")
            elif ESCAPED_BYTE.search(row[column]):
                yield line, BadRecord("this is not UTF-8")
            elif row != header:  # Files that were joined repeat it.
                yield line, row[column]
            line = rows.line_num + 1
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise UserError(
            f"{file}, line {line}: the table is broken or cut off here ({reason}). "
            f"{RAW_TSV_HINT if may_be_raw else 'Fix the file.'}"
        ) from None


def _is_several_rows(row: list[str], columns: int) -> bool:
    lines = "\t".join(row).split("\n")
    return min(len(lines), columns) > 1 and all(line.count("\t") == columns - 1 for line in lines)


def columnar_values(file: Path, kind: Kind, field: str) -> Iterator[Any]:
    """Yield each row's value. Text that is not UTF-8 gives a BadRecord."""
    for values in _parquet(file, field) if kind.format == "parquet" else _arrow(file, kind, field):
        for value in values:
            try:
                text = value.as_py()
                yield text.decode() if isinstance(text, bytes) else text
            except UnicodeDecodeError:
                yield BadRecord("this is not UTF-8")


def _column(file: Path, names: list[str], field: str) -> str:
    try:
        column = find_field(names, field)
    except BadRecord as why:
        raise MissingColumn(f"{file}: {why}.") from None
    if names.count(column) > 1:
        raise UserError(f"{file} has two columns named {column!r}. Rename one.")
    return column


def _parquet(file: Path, field: str) -> Iterator[pa.Array]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        column = _column(file, table.schema_arrow.names, field)
        for batch in table.iter_batches(256, columns=[column], use_threads=False):
            yield batch.column(0)


def _arrow(file: Path, kind: Kind, field: str) -> Iterator[pa.Array]:
    with pa.OSFile(str(file)) as source:
        if kind.format == "arrow":
            table = pa.ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            # pyarrow takes a stream that is cut off between two batches for a whole one.
            source.seek(-len(END_OF_ARROW_STREAM), os.SEEK_END)
            if source.read() != END_OF_ARROW_STREAM:
                raise OSError("the Arrow stream has no end mark")
            source.seek(0)
            batches = table = pa.ipc.open_stream(source)
        column = _column(file, table.schema.names, field)
        for batch in batches:
            yield batch.column(column)
