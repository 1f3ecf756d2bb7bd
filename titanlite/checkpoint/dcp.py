"""Reads torch.distributed.checkpoint's files, without running code from them."""

import functools
import pickle
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from titanlite.checkpoint.index import METADATA, Chunk, Entry, TableIndex, has_table
from titanlite.checkpoint.pieces import Piece, assemble
from titanlite.checkpoint.wrapped_tensors import load_tensor
from titanlite.errors import UserError
from titanlite.nn.init import Region

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {
        "Size",
        *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
    },
    "collections": {"OrderedDict"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, which a checkpoint never needs"
            )
        return super().find_class(module, name)


class _PickledIndex:
    """For checkpoints that have only PyTorch's index."""

    def __init__(self, folder: Path) -> None:
        try:
            with (folder / METADATA).open("rb") as stream:
                metadata = _Unpickler(stream).load()
            self.places = metadata.storage_data
            stored = metadata.state_dict_metadata.items()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(f"cannot read {folder / METADATA}: {error}.") from None
        self.stored = {name: e for name, e in stored if isinstance(e, TensorStorageMetadata)}
        self.entries = {
            name: Entry(str(each.properties.dtype).removeprefix("torch."), tuple(each.size))
            for name, each in self.stored.items()
        }

    def chunks(self, name: str, region: Region) -> Iterator[Chunk]:
        for chunk in self.stored[name].chunks:
            if place := self.places.get(MetadataIndex(name, chunk.offsets)):
                file = Path(place.relative_path).name
                yield Chunk(
                    list(chunk.offsets), list(chunk.sizes), file, place.offset, place.length
                )


class DcpTensors:
    """Reads any part of any tensor, whatever the layout that saved it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = TableIndex(folder) if has_table(folder) else _PickledIndex(folder)
        self.shapes = {name: entry.shape for name, entry in self.index.entries.items()}

    def read(self, name: str, region: Region) -> Tensor:
        if any(s.start == s.stop for s in region):
            dtype = getattr(torch, self.index.entries[name].dtype)
            return torch.empty([s.stop - s.start for s in region], dtype=dtype)
        pieces = (
            Piece(chunk.starts, chunk.sizes, functools.partial(self._chunk, name, chunk))
            for chunk in self.index.chunks(name, region)
        )
        return assemble(name, pieces, region, self.folder)

    def _chunk(self, name: str, chunk: Chunk, region: Region) -> Tensor:
        file = self.folder / chunk.file
        try:
            with file.open("rb") as stream:
                stream.seek(chunk.offset)
                shard = load_tensor(stream.read(chunk.length))
        except Exception as error:
            reason = getattr(error, "strerror", "it is cut off or damaged")
            raise UserError(f"cannot read {name} from {file}: {reason}.") from None
        return shard[region]
