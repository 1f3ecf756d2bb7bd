"""Where each shard of each tensor lies in a checkpoint's files.

PyTorch's `.metadata` has an object for every shard, and must be read whole. Ours is a table of the
same facts, of which a rank reads only the rows near its own shards.
"""

import bisect
import io
import json
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from titanlite import torch_private
from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.nn.init import Region

FORMAT_VERSION = 1
METADATA, LISTING, TABLE = ".metadata", "index.json", "index.npy"
STARTS = 3
"""A row of the table has a rank, an offset and a length, and from this column on the shard's starts
and then its sizes. A tensor's rows are together, and ordered by their starts."""


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Chunk(NamedTuple):
    starts: list[int]
    sizes: list[int]
    file: str
    offset: int
    length: int


def file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def index_files(
    entries: dict[str, Entry], counts: list[int], table: np.ndarray
) -> dict[str, bytes]:
    """Return both indexes. Each of the `entries` has that many rows of the table."""
    stops = np.cumsum(counts).tolist()
    tensors = {
        name: {"dtype": entry.dtype, "shape": entry.shape, "rows": [stop - count, stop]}
        for (name, entry), count, stop in zip(entries.items(), counts, stops, strict=True)
    }
    metadata = _pytorchs_index(entries, np.split(table, stops[:-1]) if stops else [])
    listing = {
        "format_version": FORMAT_VERSION,
        "metadata_bytes": len(metadata),
        "tensors": tensors,
    }
    np.save(stream := io.BytesIO(), table)
    return {METADATA: metadata, LISTING: json.dumps(listing).encode(), TABLE: stream.getvalue()}


def _pytorchs_index(entries: dict[str, Entry], tables: list[np.ndarray]) -> bytes:
    stored, places = {}, {}
    files = [file_of(rank) for rank in range(max((t[:, 0].max() + 1 for t in tables), default=0))]
    tilings: dict[object, list[ChunkStorageMetadata]] = {}  # Most tensors are cut like another.
    for (name, entry), rows in zip(entries.items(), tables, strict=True):
        boxes = _boxes(rows, len(entry.shape))
        if (tiling := (boxes.shape, boxes.tobytes())) not in tilings:
            tilings[tiling] = [
                ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes.tolist()
            ]
        chunks, properties = tilings[tiling], TensorProperties(getattr(torch, entry.dtype))
        stored[name] = TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
        for chunk, (rank, offset, length) in zip(chunks, rows[:, :STARTS].tolist(), strict=True):
            place = torch_private.dcp_place(files[rank], offset, length)
            places[MetadataIndex(name, chunk.offsets)] = place
    paths = {name: (name,) for name in stored}
    return pickle.dumps(Metadata(dict(stored), paths, places, version="1.0.0"))


def _boxes(rows: np.ndarray, dims: int) -> np.ndarray:
    """Return [shards, 2, dims]: the starts and the sizes."""
    return rows[:, STARTS:].reshape(len(rows), 2, (rows.shape[1] - STARTS) // 2)[..., :dims]


def has_table(folder: Path) -> bool:
    """One that another tool has written over no longer goes with its `.metadata`."""
    if not ((folder / LISTING).exists() and (folder / METADATA).exists()):
        return False
    listing = read_json(folder / LISTING)
    is_known = listing.get("format_version") == FORMAT_VERSION
    return is_known and listing.get("metadata_bytes") == (folder / METADATA).stat().st_size


class TableIndex:
    def __init__(self, folder: Path) -> None:
        try:
            tensors = read_json(folder / LISTING)["tensors"]
            self.table = np.load(folder / TABLE, mmap_mode="r", allow_pickle=False)
            self.entries = {n: Entry(t["dtype"], tuple(t["shape"])) for n, t in tensors.items()}
            self.rows = {name: slice(*tensor["rows"]) for name, tensor in tensors.items()}
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise UserError(f"cannot read {folder / TABLE} with its {LISTING}: {error}.") from None

    def chunks(self, name: str, region: Region) -> list[Chunk]:
        """Return at least those that overlap the region."""
        rows = np.asarray(self.table[self.rows[name]])
        boxes = _boxes(rows, len(region))
        if region:  # Shards lie on a grid, so their ends are in order too.
            first = bisect.bisect_right(boxes[..., 0], region[0].start, key=sum)
            last = bisect.bisect_left(boxes[:, 0, 0], region[0].stop)
            rows, boxes = rows[first:last], boxes[first:last]
        starts, stops = ([getattr(each, end) for each in region] for end in ("start", "stop"))
        overlaps = ((boxes[:, 0] < stops) & (boxes.sum(1) > starts)).all(1)
        places = zip(boxes[overlaps].tolist(), rows[overlaps, :STARTS].tolist(), strict=True)
        return [
            Chunk(box[0], box[1], file_of(rank), offset, length)
            for box, (rank, offset, length) in places
        ]
