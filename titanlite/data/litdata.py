"""The chunks of tokens that litgpt writes with litdata. A folder's index.json describes them.

A chunk is a uint32 count of items, that many uint32 offsets and one for the end, and the items.
"""

import logging
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from titanlite.config.load import read_json
from titanlite.data.token_files import PREFIX_BYTES, TokenFile
from titanlite.errors import UserError

log = logging.getLogger(__name__)

INDEX = "index.json"
DTYPES = {
    "no_header_tensor": {11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4"}
    | {17: "i8", 18: "i8", 20: "u2"},
    "no_header_numpy": dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])),
}


class Chunks:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.listed: dict[Path, tuple[dict[str, Any], np.dtype]] = {}
        for folder in dict.fromkeys(path.parent for path in paths):
            self.listed |= _read_index(folder / INDEX)
        named = set(paths)
        if absent := [path for path in self.listed if path not in named]:
            log.warning(f"{len(absent)} chunk(s) of an index are left out, such as {absent[0]}.")
        # By name, chunk-0-10 would come before chunk-0-2.
        chunks = (path for path in self.listed if path in named)
        self.in_order = [next(chunks) if path in self.listed else path for path in paths]

    def open(self, path: Path) -> TokenFile | None:
        """Return nothing if `path` is not a chunk."""
        with path.open("rb") as stream:
            items, first = struct.unpack("<2I", stream.read(8).ljust(8, b"\0"))
            stream.seek(4 * (items + 1))
            end = int.from_bytes(stream.read(4), "little")
        is_chunk = first == 4 * (items + 2)
        if path not in self.listed:
            if is_chunk and end == path.stat().st_size:
                raise UserError(
                    f"{path} is a chunk of litdata's, and no {INDEX} beside it lists it. Copy that "
                    "too, or finish the job that writes them."
                )
            return None
        entry, dtype = self.listed[path]
        if not is_chunk or items != entry["chunk_size"] or end < first:
            raise UserError(f"{path} is cut off, or is not the chunk in {INDEX}. Copy it again.")
        prefixes = items if entry.get("dim") is None else 0
        tokens = (end - first - PREFIX_BYTES * prefixes) // dtype.itemsize
        return TokenFile(path, dtype, first, tokens, "litdata's chunks", items=prefixes)


def _read_index(file: Path) -> dict[Path, tuple[dict[str, Any], np.dtype]]:
    try:
        index = read_json(file) if file.exists() else {}
        config = index["config"]
        (item, *more), entries = config["data_format"], index["chunks"]
        chunks = {file.with_name(entry["filename"]): entry for entry in entries}
    except (KeyError, TypeError, ValueError, UserError):  # Another tool's index.
        return {}
    kind, _, code = item.partition(":")
    dtype = DTYPES.get(kind, {}).get(int(code) if code.isdecimal() else -1)
    if more or dtype is None:
        raise UserError(
            f"{file} describes items of {item}{' and more' if more else ''}. Write each item as one flat "
            "tensor of integer ids."
        )
    if config.get("compression") or config.get("encryption"):
        raise UserError(
            f"{file} describes compressed or encrypted chunks, and tokens are read in place. Write "
            "them without."
        )
    return {path: (entry, np.dtype(f"<{dtype}")) for path, entry in chunks.items()}
