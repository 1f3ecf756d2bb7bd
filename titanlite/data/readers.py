"""Reads text files of every format as a stream of documents, in bounded memory."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from titanlite.data.inputs import COMPRESSIONS, file_format
from titanlite.errors import UserError

MAX_RECORD_BYTES = 64 * 2**20
"""The limit on one line of JSONL, or one element of a JSON array. Plain text has none."""
READ_BYTES = 2**18
SPANS_LINES = re.compile(rb"\s*(\[|\{\s*\n)")
SURELY_SPANS_LINES = re.compile(rb'\s*(\[\s*\{|\{\s*\n\s*")')
"""In JSONL, any other opening bracket is a bad first line, which can be skipped."""
ARCHIVE = re.compile(rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY&SY|PK\x03\x04")


@dataclass(frozen=True)
class TextOptions:
    field: str = "text"
    skip_bad_lines: bool = False


class Text(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    last: bool = True


class Skipped(NamedTuple):
    why: str


class BadRecord(Exception):
    """One record is wrong, and those after it can still be read."""


def read_documents(file: Path, options: TextOptions) -> Iterator[Text | Skipped]:
    """Yield the file's documents. Empty ones are dropped."""
    reader = _Reader(file, options)
    try:
        yield from reader.documents()
    except (OSError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        advice = "If the file is cut off, fetch it again."
        if "too much memory" in reason:
            advice = "Unpack it with `zstd -d --long=31`, or pack it without --long."
        raise UserError(f"{reader.where()}: cannot read on: {reason}. {advice}") from None


class _Reader:
    def __init__(self, file: Path, options: TextOptions) -> None:
        self.file, self.options = file, options
        self.format = file_format(file)
        self.line = 1

    def where(self) -> str:
        return f"{self.file}, {'row' if self.format == '.parquet' else 'line'} {self.line}"

    def documents(self) -> Iterator[Text | Skipped]:
        if self.format == ".parquet":
            yield from self._parquet()
            return
        compression = COMPRESSIONS.get(self.file.suffix.lower())
        with self.file.open("rb") as raw:
            if compression and not raw.peek(1):
                raise OSError("the archive has no bytes")
            stream: Any = raw
            if compression:
                stream = io.BufferedReader(pa.CompressedInputStream(raw, compression))
            head = stream.peek(4096)
            if ARCHIVE.match(head):
                raise UserError(
                    f"{self.where()}: this is an archive. Unpack it or, if it is gzip or zstd, "
                    "end its name in .gz or .zst."
                )
            if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
                raise UserError(f"{self.where()}: this is UTF-16 or binary. Save it as UTF-8.")
            if head.startswith(codecs.BOM_UTF8):
                bom = stream.read(len(codecs.BOM_UTF8))
                head = head[len(bom) :]
            spans_lines = SPANS_LINES if self.format == ".json" else SURELY_SPANS_LINES
            if self.format not in (".json", ".jsonl", ".ndjson"):
                yield from self._plain(stream)
            elif spans_lines.match(head):
                yield from self._json(stream)
            else:
                yield from self._lines(stream)

    def _bad(self, why: object) -> Skipped:
        if not self.options.skip_bad_lines:
            raise UserError(
                f"{self.where()}: {why}. Fix it, or skip such lines with --skip-bad-lines "
                "(training.skip_bad_lines in a config)."
            )
        return Skipped(f"{self.where()}: {why}")

    def _column(self, names: Any) -> str:
        field = self.options.field
        if field in names:
            return field
        if len(alike := [name for name in names if name.lower() == field.lower()]) == 1:
            return alike[0]
        raise BadRecord(
            f"there is no field {field!r}, only {', '.join(map(repr, list(names)[:12])) or 'none'} "
            "(--text-field or training.text_field chooses another)"
        )

    def _record(self, record: Any) -> Iterator[Text | Skipped]:
        try:
            if not isinstance(record, dict):
                raise BadRecord(f"expected an object with a {self.options.field!r} field")
            text = record[self._column(record)]
            if not isinstance(text, str):
                raise BadRecord(f"{self.options.field!r} is {repr(text)[:30]}, not text")
            if not text.isascii():
                text.encode()
        except BadRecord as why:
            yield self._bad(why)
        except UnicodeEncodeError:
            yield self._bad("the text has half of a surrogate pair")
        else:
            if text and not text.isspace():
                yield Text(text)

    def _lines(self, stream: BinaryIO) -> Iterator[Text | Skipped]:
        while line := stream.readline(MAX_RECORD_BYTES + 1):
            if len(line) > MAX_RECORD_BYTES:
                yield self._bad(
                    f"the line is over {MAX_RECORD_BYTES >> 20} MiB (a .txt file has no limit)"
                )
                while line and not line.endswith(b"\n"):
                    line = stream.readline(READ_BYTES)
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    record = json.loads(line.decode())
                except UnicodeDecodeError:
                    yield self._bad("this is not UTF-8")
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", "too deep or too long")
                    yield self._bad(f"not valid JSON ({reason})")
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

    def _parquet(self) -> Iterator[Text | Skipped]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(self.file, buffer_size=2**20, pre_buffer=False) as table:
            try:
                column = self._column(table.schema_arrow.names)
            except BadRecord as why:
                raise UserError(f"{self.file}: {why}.") from None
            for batch in table.iter_batches(256, columns=[column], use_threads=False):
                for value in batch.column(0):
                    try:
                        text = value.as_py()
                        record = {column: text.decode() if isinstance(text, bytes) else text}
                    except UnicodeDecodeError:
                        yield self._bad("this is not UTF-8")
                    else:
                        yield from self._record(record)
                    self.line += 1
