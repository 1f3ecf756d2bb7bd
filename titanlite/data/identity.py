"""Tells whether two streams hold the same tokens, however those are cut into files.

A fingerprint takes the length and samples, so it is quick. A hash takes every token. It is paid for
once: it holds for as long as the files' sizes and times do, and the cache and checkpoints keep it.
"""

import contextlib
import hashlib
import json
import logging
import threading
from pathlib import Path
from typing import Any, NamedTuple

from titanlite.data.stream import Stream
from titanlite.errors import UserError
from titanlite.files import write_atomically

log = logging.getLogger(__name__)

BLOCK_TOKENS = 2**22
"""A hash goes on in blocks. A fingerprint takes all of a stream that is no longer than one."""
SAMPLES, SAMPLE_TOKENS = 64, 1024
BLOCKS_BETWEEN_NOTES = 2**10


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def fingerprint(stream: Stream) -> str:
    if len(stream) <= BLOCK_TOKENS:
        return digest(len(stream), _hash("", stream, 0, len(stream)))
    starts = [number * (len(stream) - SAMPLE_TOKENS) // (SAMPLES - 1) for number in range(SAMPLES)]
    return digest(len(stream), [_hash("", stream, start, SAMPLE_TOKENS) for start in starts])


def _hash(before: str, stream: Stream, start: int, count: int) -> str:
    """Hash the ids in the narrowest type that holds them, whatever type their files have."""
    runs = [ids for _, ids in stream.runs(start, count)]
    is_narrow = all(ids.dtype == "<u2" or 0 <= ids.min() <= ids.max() < 2**16 for ids in runs)
    found = hashlib.sha256(before.encode())
    for ids in runs:
        found.update(ids.astype("<u2" if is_narrow else "<u4", copy=False).data)
    return found.hexdigest()


class Hashed(NamedTuple):
    """The hash of a stream's first `tokens`."""

    tokens: int = 0
    sha256: str = ""


class TokenHash:
    def __init__(self, stream: Stream, stream_fingerprint: str, cache: Path) -> None:
        self.stream = stream
        self.stamp = digest(stream_fingerprint, [_stamp(file.path) for file in stream.files])
        self.note = cache / "hashes" / f"{self.stamp}.json"
        self.hashed = _read_note(self.note)

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint keeps."""
        return {"stamp": self.stamp, **self.hashed._asdict()}

    def advance(self, until: int, stop: threading.Event | None = None) -> None:
        while self.hashed.tokens < until and not (stop and stop.is_set()):
            start, before = self.hashed
            count = min(BLOCK_TOKENS, len(self.stream) - start)
            self.hashed = Hashed(start + count, _hash(before, self.stream, start, count))
            if self.hashed.tokens // BLOCK_TOKENS % BLOCKS_BETWEEN_NOTES == 0:
                self._write_note()
        self._write_note()

    def hashed_by(self, record: dict[str, Any]) -> Hashed:
        """Return the hash of a checkpoint's files. It may have gone on after the save."""
        noted = _read_note(self.note.with_stem(record["stamp"]))
        return max(Hashed(record["tokens"], record["sha256"]), noted)

    def take_up(self, hashed: Hashed) -> None:
        self.hashed = max(self.hashed, hashed)

    def hash_of_first(self, tokens: int) -> Hashed:
        """Work it out now, unless it is known."""
        known = self.hashed
        if known.tokens > tokens:
            self.hashed = Hashed()
        while self.hashed.tokens < tokens:
            log.info(f"{self.hashed.tokens:,} of {tokens:,} tokens are compared.")
            self.advance(min(tokens, self.hashed.tokens + 8 * BLOCKS_BETWEEN_NOTES * BLOCK_TOKENS))
        found = self.hashed
        self.take_up(known)
        return found

    def _write_note(self) -> None:
        with contextlib.suppress(OSError):  # Checkpoints have it too.
            self.note.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.note, json.dumps(self.hashed._asdict()))


def _read_note(file: Path) -> Hashed:
    try:
        return Hashed(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return Hashed()


def _stamp(file: Path) -> tuple[object, ...]:
    """No program can set a file's ctime back, and moving its folder leaves it alone."""
    try:
        stat = file.stat()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}.") from None
    return file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def first_release_fingerprint(stream: Stream, checksums: list[str]) -> str:
    """Return what the first release's checkpoints have. `checksums` are those of prepared shards."""
    samples = (
        f"{file.tokens}:{hashlib.sha256(file.sample(16).astype('<i8').data).hexdigest()}"
        for file in stream.files
    )
    return digest(checksums or list(samples))
