"""Writes torch.distributed.checkpoint's files, and reads them without running code from them."""

import functools
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from titanlite.checkpoint.pieces import Piece, assemble
from titanlite.checkpoint.wrapped_tensors import load_tensor
from titanlite.errors import UserError
from titanlite.nn.init import Region

METADATA = ".metadata"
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


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save answers a failed write with an error of its own, about a file position.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def write_tensors(tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup) -> None:
    """Write the shards. Every rank of `group` calls this, on any thread: it uses no GPU stream."""
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group)
    except dcp.CheckpointException as failure:
        first_failure = next(iter(failure.failures.values()))
        cause: Any = first_failure[0]  # The exception comes with its traceback.
        raise cause if isinstance(cause, OSError) else OSError(0, str(cause)[:200]) from None


class DcpTensors:
    """Reads any part of any tensor, whatever the layout that saved it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with (folder / METADATA).open("rb") as stream:
                metadata = _Unpickler(stream).load()
            self.places = metadata.storage_data
            entries = metadata.state_dict_metadata.items()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(f"cannot read {folder / METADATA}: {error}.") from None
        self.entries = {name: e for name, e in entries if isinstance(e, TensorStorageMetadata)}
        self.shapes = {name: tuple(entry.size) for name, entry in self.entries.items()}

    def read(self, name: str, region: Region) -> Tensor:
        entry = self.entries[name]
        if any(s.start == s.stop for s in region):
            return torch.empty([s.stop - s.start for s in region], dtype=entry.properties.dtype)
        pieces = (
            Piece(chunk.offsets, chunk.sizes, functools.partial(self._chunk, name, chunk.offsets))
            for chunk in entry.chunks
        )
        return assemble(name, pieces, region, self.folder)

    def _chunk(self, name: str, offsets: torch.Size, region: Region) -> Tensor:
        place = self.places[MetadataIndex(name, offsets)]
        file = self.folder / Path(place.relative_path).name
        try:
            with file.open("rb") as stream:
                stream.seek(place.offset)
                chunk = load_tensor(stream.read(place.length))
        except Exception as error:
            reason = getattr(error, "strerror", "it is cut off or damaged")
            raise UserError(f"cannot read {name} from {file}: {reason}.") from None
        return chunk[region]
