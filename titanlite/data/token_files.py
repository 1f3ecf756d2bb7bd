"""Files of token ids, read in place: our shards, .npy, Megatron, llm.c and nanoGPT."""

import contextlib
import functools
import hashlib
import math
import mmap
import os
import resource
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from titanlite.errors import UserError

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_HEADER_BYTES = 1024  # 256 int32: magic, version, tokens, then zeros
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
SAMPLES, SAMPLE_TOKENS = 16, 4096


class TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    tokens: int
    held: mmap.mmap | None = None
    """A map that keeps the file readable if it is deleted."""

    def holding(self) -> "TokenFile":
        """Without a descriptor to spare for that, the file is left to be opened when it is read."""
        with contextlib.suppress(OSError, ValueError), self.path.open("rb") as stream:
            if stream.fileno() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                return self._replace(held=mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        return self

    def check_size(self) -> "TokenFile":
        expected = self.offset + self.tokens * self.dtype.itemsize
        found = f"has {self.path.stat().st_size:,}" if self.path.exists() else "is missing"
        if found != f"has {expected:,}":
            raise UserError(
                f"{self.path} should have {expected:,} bytes, and {found}. Copy or prepare it again."
            )
        return self

    def read(self, start: int, count: int) -> np.ndarray:
        """Return a view of up to `count` ids."""
        memory = self._memory()
        count, at = min(count, self.tokens - start), self.offset + start * self.dtype.itemsize
        # Left to a page fault, the system would fetch hundreds of KiB around a row of eight.
        lead = at % mmap.PAGESIZE
        memory.madvise(mmap.MADV_WILLNEED, at - lead, lead + count * self.dtype.itemsize)
        return np.frombuffer(memory, self.dtype, count, at)

    def _memory(self) -> mmap.mmap:
        try:
            if self.held is not None and self.held.size() == len(self.held):
                return self.held
            stat = os.stat(self.path)
            if stat.st_size != self.offset + self.tokens * self.dtype.itemsize:
                self.check_size()
            return _map(self.path, stat.st_ino, stat.st_mtime_ns, stat.st_size)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}.") from None

    def sample(self) -> np.ndarray:
        """Read evenly spaced runs of ids, the first and last included, or all of a small file."""
        if self.tokens <= 256 * SAMPLE_TOKENS:
            return self.read(0, self.tokens)
        starts = np.linspace(0, self.tokens - SAMPLE_TOKENS, SAMPLES, dtype=np.int64)
        return np.concatenate([self.read(start, SAMPLE_TOKENS) for start in starts.tolist()])

    def fingerprint(self) -> str:
        return f"{self.tokens}:{hashlib.sha256(self.sample().astype('<i8').tobytes()).hexdigest()}"


@functools.lru_cache(maxsize=256)  # Each map holds a file descriptor, and a corpus has thousands.
def _map(path: Path, *version: int) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def open_token_file(path: Path) -> TokenFile:
    try:
        if path.suffix.lower() == ".npy":
            return _npy(path).check_size()
        if path.suffix.lower() != ".bin":
            raise UserError(
                f"{path} is not a plain .npy or .bin, and is among files that are. Name it apart."
            )
        for suffix in (".idx", ".IDX"):
            if (index := path.with_suffix(suffix)).exists():
                return _megatron(path, index).check_size()
        return _llmc_or_nanogpt(path).check_size()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def _npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise UserError(
            f"{path} is cut off, or is not a plain array. Save token ids with numpy.save."
        ) from None
    if (
        not isinstance(array, np.memmap)
        or array.dtype.kind not in "iu"
        or not array.flags.c_contiguous
    ):
        raise UserError(f"{path} should hold integer token ids, in C order. Save it again.")
    return TokenFile(path, array.dtype, array.offset, array.size)


def _megatron(path: Path, index: Path) -> TokenFile:
    """Read the index. Sequences lie end to end, so the last one's end is the total length."""
    with index.open("rb") as stream:
        try:
            header = stream.read(MEGATRON_HEADER.size)
            magic, version, code, sequences, _ = MEGATRON_HEADER.unpack(header)
            if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_DTYPES:
                raise UserError(f"{index} is not a version 1 Megatron index of integer tokens.")
            dtype = np.dtype(MEGATRON_DTYPES[code])
            if not sequences:
                return TokenFile(path, dtype, 0, 0)
            # The header is followed by all the int32 lengths, and then all the int64 offsets.
            stream.seek(MEGATRON_HEADER.size + 4 * (sequences - 1))
            (length,) = struct.unpack("<i", stream.read(4))
            stream.seek(MEGATRON_HEADER.size + 4 * sequences + 8 * (sequences - 1))
            (pointer,) = struct.unpack("<q", stream.read(8))
        except (struct.error, OverflowError, ValueError):
            raise UserError(f"{index} is cut off. Copy it again.") from None
    return TokenFile(path, dtype, 0, pointer // dtype.itemsize + length)


def _llmc_or_nanogpt(path: Path) -> TokenFile:
    with path.open("rb") as stream:
        head = stream.read(LLMC_HEADER_BYTES)
    magic, version, tokens = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        return TokenFile(path, np.dtype(LLMC_DTYPES[magic, version]), LLMC_HEADER_BYTES, tokens)
    if 20240000 < magic < 20250000 and not any(head[16:]):
        raise UserError(
            f"{path} has an llm.c header ({magic}, version {version}) that is not one of training tokens."
        )
    # nanoGPT writes bare uint16. Wider ids read that way would have a 0 or 1 in every other place.
    ids = np.frombuffer(head, "<u2", count=len(head) // 2)
    high_halves = ids[1::2]
    if len(high_halves) >= 32 and high_halves.max() <= 3 < ids.max():
        raise UserError(
            f"{path} has no header and looks wider than uint16. Put its .idx beside it, or save it as .npy."
        )
    return TokenFile(path, np.dtype("<u2"), 0, math.ceil(path.stat().st_size / 2))
