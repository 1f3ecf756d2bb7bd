"""A file of token ids, read in place. token_formats.py finds where in a file they lie."""

import contextlib
import functools
import mmap
import os
import resource
from pathlib import Path
from typing import NamedTuple

import numpy as np

from titanlite.errors import UserError

SAMPLE_TOKENS = 4096
MAPPED_BYTES = 2**20
"""A longer read is a copy, which leaves the interpreter's lock to other threads while it waits."""
PREFIX_BYTES = 4


class TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    tokens: int
    format: str
    guessed_width: bool = False
    """Whether neither the file nor the user gave `dtype`."""
    items: int = 0
    """If not 0, the ids lie in this many runs, each after its size, as litdata can write them."""
    held: mmap.mmap | None = None
    """A map that keeps the file readable if it is deleted."""

    @property
    def size(self) -> int:
        return self.offset + self.tokens * self.dtype.itemsize + self.items * PREFIX_BYTES

    @property
    def width_hint(self) -> str:
        if not self.guessed_width:
            return ""
        return (
            f" The file does not record its ids' width, and was read as {self.dtype.name}; "
            "training.token_dtype (--token-dtype) gives another."
        )

    def holding(self) -> "TokenFile":
        """Without a descriptor to spare for that, the file is left to be opened when it is read."""
        with contextlib.suppress(OSError, ValueError), self.path.open("rb") as stream:
            if stream.fileno() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                return self._replace(held=mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        return self

    def check_size(self) -> "TokenFile":
        size = self.path.stat().st_size if self.path.exists() else None
        if size != self.size:
            found = "is missing" if size is None else f"has {size:,}"
            raise UserError(
                f"{self.path} should have {self.size:,} bytes, and {found}. Copy or prepare it "
                f"again.{self.width_hint}"
            )
        return self

    def read(self, start: int, count: int) -> np.ndarray:
        """Return up to `count` ids."""
        width = self.dtype.itemsize
        first, end = start * width, min(start + count, self.tokens) * width
        if not self.items:
            return self._bytes(self.offset + first, end - first).view(self.dtype)
        # The file's header has each run's offset. `starts` leaves the sizes before them out.
        offsets = self._bytes(4, 4 * self.items).view("<u4").astype(np.int64)
        starts = offsets - self.offset - PREFIX_BYTES * np.arange(self.items)
        before, through = np.searchsorted(starts, [first, end - 1], side="right").tolist()
        at = self.offset + first + PREFIX_BYTES * before
        raw = self._bytes(at, end - first + PREFIX_BYTES * (through - before))
        sizes = offsets[before:through, None] - at + np.arange(PREFIX_BYTES)
        return np.delete(raw, sizes.ravel()).view(self.dtype)

    def sample(self, runs: int) -> np.ndarray:
        """Read evenly spaced runs of ids, the first and last included, or all of a small file."""
        if self.tokens <= runs**2 * SAMPLE_TOKENS:
            return self.read(0, self.tokens)
        starts = np.linspace(0, self.tokens - SAMPLE_TOKENS, runs, dtype=np.int64)
        return np.concatenate([self.read(start, SAMPLE_TOKENS) for start in starts.tolist()])

    def _bytes(self, at: int, count: int) -> np.ndarray:
        try:
            memory = self.held
            if memory is None or memory.size() != len(memory):
                stat = os.stat(self.path)
                if stat.st_size != self.size:
                    self.check_size()
                if count > MAPPED_BYTES:
                    return np.fromfile(self.path, np.uint8, count, offset=at)
                memory = _map(self.path, stat.st_ino, stat.st_mtime_ns, stat.st_size)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}.") from None
        if count <= MAPPED_BYTES:
            # Left to a page fault, the system would fetch hundreds of KiB around a row of eight.
            lead = at % mmap.PAGESIZE
            memory.madvise(mmap.MADV_WILLNEED, at - lead, lead + count)
        return np.frombuffer(memory, np.uint8, count, at)


@functools.lru_cache(maxsize=256)  # Each map holds a file descriptor, and a corpus has thousands.
def _map(path: Path, *version: int) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
