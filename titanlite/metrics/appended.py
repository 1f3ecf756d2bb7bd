"""A file that grows by whole entries, and whose disk may be full for a while."""

import contextlib
import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)


class AppendedFile:
    """What cannot be written waits in memory, and goes out with the next entry."""

    def __init__(self, path: Path) -> None:
        self.path, self.unwritten = path, bytearray()
        self.is_failing = False
        self.whole_bytes: int | None = None
        """While a write is unfinished, the file's size before it."""

    def append(self, entry: bytes) -> None:
        self.unwritten += entry
        self.write_what_waits()

    def size(self) -> int:
        """Return the bytes on the disk, with any part of an entry that could not be taken back."""
        return os.path.getsize(self.path) if os.path.isfile(self.path) else 0

    def write_what_waits(self) -> None:
        if not self.unwritten:
            return
        try:
            self._write()
        except OSError as error:
            with contextlib.suppress(OSError):  # The next write tries this again.
                self._drop_torn_entry()
            if not self.is_failing:
                log.warning(
                    "Cannot write %s: %s. The run goes on, and keeps trying.",
                    self.path,
                    error.strerror,
                )
            self.is_failing = True
        else:
            if self.is_failing:
                log.info("%s is up to date again.", self.path)
            self.unwritten, self.whole_bytes, self.is_failing = bytearray(), None, False

    def _write(self) -> None:
        self._drop_torn_entry()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as stream:
            self.whole_bytes = stream.tell()
            stream.write(self.unwritten)

    def _drop_torn_entry(self) -> None:
        if self.whole_bytes is not None and self.size() > self.whole_bytes:
            os.truncate(self.path, self.whole_bytes)
