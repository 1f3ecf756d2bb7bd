"""Reads text files of every format as a stream of documents, in bounded memory."""

import codecs
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from titanlite.data import formats, tables
from titanlite.data.formats import FORMAT_KEY, ReadOptions
from titanlite.data.tables import BadRecord
from titanlite.errors import UserError

MAX_RECORD_BYTES = 64 * 2**20
"""The limit on a line of JSONL, an element of a JSON array or a field of CSV. Plain text has none."""
READ_BYTES = 2**18
SPANS_LINES = re.compile(rb"\s*(\[|\{\s*\n)")
SURELY_SPANS_LINES = re.compile(rb'\s*(\[\s*\{|\{\s*\n\s*")')
"""In JSONL, any other opening bracket is a bad first line, which can be skipped."""
HOLE = "\0" * 8
Item = TypeVar("Item")


class Text(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    last: bool = True


class Skipped(NamedTuple):
    why: str


def read_documents(file: Path, options: ReadOptions) -> Iterator[Text | Skipped]:
    """Yield the file's documents. Empty ones are dropped."""
    return _explained(_Reader(file, options))


def read_records(
    file: Path,
    options: ReadOptions,
    fields: Sequence[str],
    optional: Sequence[str],
    convert: Callable[[dict[str, Any]], Item],
) -> Iterator[Item | Skipped]:
    """Yield each record, converted. It has `fields`, and those of `optional` that the file has."""
    first = _RecordReader(file, dataclasses.replace(options, field=fields[0]))
    if first.kind.format == "text":
        raise UserError(
            f"{file} is plain text, and has no field {fields[0]!r}. Set example_fields only on the "
            "entries of training.sources that hold examples."
        )
    readers = [first]
    if first.kind.format != "json":  # A table is read a column at a time.
        others = [*fields[1:], *(name for name in optional if has_fields(file, options, [name]))]
        readers += [_RecordReader(file, dataclasses.replace(options, field=n)) for n in others]
    for parts in zip(*map(_explained, readers), strict=True):
        if skipped := [part for part in parts if isinstance(part, Skipped)]:
            yield skipped[0]
            continue
        try:
            yield convert({name: value for part in parts for name, value in part.items()})
        except BadRecord as why:
            yield first.bad(why)


def has_fields(file: Path, options: ReadOptions, fields: Sequence[str]) -> bool:
    """Whether its first records have them. Any fault is left for the reading to report."""
    try:
        for field in fields:
            reader = _RecordReader(
                file, dataclasses.replace(options, field=field, skip_bad_lines=True)
            )
            if reader.kind.format == "text":
                return False
            records = (each for each in _explained(reader) if isinstance(each, dict))
            first = itertools.islice(records, formats.JUDGED_ROWS)
            tables.find_field({name.strip().lower() for each in first for name in each}, field)
    except (UserError, BadRecord):
        return False
    return True


def _explained(reader: "_Reader") -> Iterator[Any]:
    try:
        yield from reader.documents()
    except formats.READ_ERRORS as error:
        raise formats.read_failure(reader.where(), error) from None
    except UserError as error:
        if not reader.kind.is_guessed:
            raise
        raise UserError(
            f"{error}\nIts content suggested reading {reader.kind.describe(reader.options.field)}. "
            f'If it is plain text, set {FORMAT_KEY} to "text".'
        ) from None


def lacks_text_column(table: Path, options: ReadOptions) -> bool:
    """A fault further on than the header is left for the reading to report."""
    try:
        formats.identify(table, options)
    except UserError:
        return True
    try:
        next(read_documents(table, options), None)
    except UserError as error:
        return isinstance(error, tables.MissingColumn)
    return False


class _Reader:
    def __init__(self, file: Path, options: ReadOptions) -> None:
        self.file, self.options = file, options
        self.kind = formats.identify(file, options)
        self.is_columnar = self.kind.format in formats.BINARY_FORMATS
        self.line = 1

    def where(self) -> str:
        return f"{self.file}, {'row' if self.is_columnar else 'line'} {self.line}"

    def documents(self) -> Iterator[Text | Skipped]:
        file, kind, field = self.file, self.kind, self.options.field
        if self.is_columnar:
            for value in tables.columnar_values(file, kind, field):
                yield from self._cell(value)
                self.line += 1
            return
        stream: Any
        with formats.unpacked(file, kind.compression) as stream:
            if stream.peek(4096).startswith(codecs.BOM_UTF8):
                stream.read(len(codecs.BOM_UTF8))
            is_named_json = formats.named_format(file) == ".json"
            spans_lines = SPANS_LINES if is_named_json else SURELY_SPANS_LINES
            if kind.format == "text":
                yield from self._plain(stream)
            elif kind.format != "json":
                values = tables.delimited_values(file, stream, kind, self.options, MAX_RECORD_BYTES)
                for line, value in values:
                    self.line = line
                    yield from self._cell(value)
            elif spans_lines.match(stream.peek(4096)):
                yield from self._json(stream)
            else:
                yield from self._lines(stream)

    def _cell(self, value: Any) -> Iterator[Text | Skipped]:
        if isinstance(value, BadRecord):
            yield self.bad(value)
        else:
            yield from self._record({self.options.field: value})

    def bad(self, why: object) -> Skipped:
        if not self.options.skip_bad_lines:
            raise UserError(
                f"{self.where()}: {why}. Fix it, or skip such lines with --skip-bad-lines "
                "(training.skip_bad_lines in a config)."
            )
        return Skipped(f"{self.where()}: {why}")

    def _record(self, record: Any) -> Iterator[Text | Skipped]:
        try:
            if not isinstance(record, dict):
                raise BadRecord(f"expected an object with a {self.options.field!r} field")
            text = record[tables.find_field(record, self.options.field)]
            if not isinstance(text, str):
                raise BadRecord(f"{self.options.field!r} is {repr(text)[:30]}, not text")
            if not text.isascii():
                text.encode()
        except BadRecord as why:
            yield self.bad(why)
        except UnicodeEncodeError:
            yield self.bad("the text has half of a surrogate pair")
        else:
            if text and not text.isspace():
                yield Text(text)

    def _lines(self, stream: BinaryIO) -> Iterator[Text | Skipped]:
        while line := stream.readline(MAX_RECORD_BYTES + 1):
            if len(line) > MAX_RECORD_BYTES:
                yield self.bad(
                    f"the line is over {MAX_RECORD_BYTES >> 20} MiB (a .txt file has no limit)"
                )
                while line and not line.endswith(b"\n"):
                    line = stream.readline(READ_BYTES)
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    record = json.loads(line.decode())
                except UnicodeDecodeError:
                    yield self.bad("this is not UTF-8")
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", "too deep or too long")
                    yield self.bad(f"not valid JSON ({reason})")
                else:
                    yield from self._record(record)
            self.line += 1

    def _decoded(self, stream: BinaryIO) -> Iterator[str]:
        """Yield the text in chunks, with Unix line ends."""
        utf8 = codecs.getincrementaldecoder("utf-8")()
        decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        line = 1
        for data in itertools.chain(iter(lambda: stream.read(READ_BYTES), b""), [b""]):
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                self.line = line + error.object.count(b"\n", 0, error.start)
                raise UserError(f"{self.where()}: this is not UTF-8. Save it as UTF-8.") from None
            line += text.count("\n")
            yield text

    def _plain(self, stream: BinaryIO) -> Iterator[Text]:
        """Yield the file as one document, without the blank lines at its two ends."""
        started, blank = False, ""
        for chunk in self._decoded(stream):
            if HOLE in chunk and self.options.format not in ("text", formats.BY_NAME):
                self.line += chunk.count("\n", 0, chunk.index(HOLE))
                raise UserError(
                    f"{self.where()}: a run of zero bytes is not text. Fetch the file again, or "
                    f'set {FORMAT_KEY} to "text" to keep them.'
                )
            self.line += chunk.count("\n")
            text, blank = blank + chunk, ""
            if not started:
                text = re.sub(r"\A\s*\n", "", text)
            body = text.rstrip()
            blank = text[len(body) :]
            if body:
                started = True
                yield Text(body, last=False)
        if started:
            end_of_line, newline, _ = blank.partition("\n")
            yield Text(end_of_line + newline)

    def _json(self, stream: BinaryIO) -> Iterator[Text | Skipped]:
        """Read an array of records, or records that span lines, without loading the whole file."""
        chunks, decoder = self._decoded(stream), json.JSONDecoder()
        gap = re.compile(r"[\s,\[\]]*")
        text, at, depth = "", 0, 0
        while True:
            between = gap.match(text, at).group()  # type: ignore[union-attr]
            depth += between.count("[") - between.count("]")
            self.line += between.count("\n")
            at += len(between)
            try:
                record, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                # Doubling what is read keeps a long record from being parsed over and over.
                more = "".join(itertools.islice(chunks, 2 + (len(text) - at) // READ_BYTES))
                if more and len(text) - at <= MAX_RECORD_BYTES:
                    text, at = text[at:] + more, 0
                    continue
                if not more and at == len(text) and depth == 0:
                    return
                self.line += text.count("\n", at, getattr(error, "pos", at))
                raise UserError(
                    f"{self.where()}: the JSON is broken or cut off here, or a record is over "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Fix the file."
                ) from None
            yield from self._record(record)
            self.line += text.count("\n", at, end)
            at = end


class _RecordReader(_Reader):
    """Yields the records themselves."""

    def _record(self, record: Any) -> Iterator[Any]:
        if not isinstance(record, dict):
            yield self.bad(f"expected an object with {self.options.field!r}")
        elif self.is_columnar:
            yield {name: _without_nulls(value) for name, value in record.items()}
        else:
            yield record


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
