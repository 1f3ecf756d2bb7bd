"""The tensors in a folder's safetensors, whole or in the pieces that PyTorch's writer leaves."""

import functools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from titanlite.checkpoint.pieces import Piece, assemble
from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.nn.init import Region

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SHARDED = "sharded"
"""The folder in which torchtitan's ranks write their pieces, before it joins them."""
PIECES = "shard-*.safetensors"


class SafetensorFiles:
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self.folder, self.files = folder, files
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.pieces: dict[str, dict[tuple[int, ...], Piece]] = {}
        for file in files:
            with _open(file) as tensors:
                places = _offsets(file, tensors.metadata() or {})
                for name in tensors.keys():  # noqa: SIM118
                    sizes = tensors.get_slice(name).get_shape()
                    offsets = places.get(name, (0,) * len(sizes))
                    self._add(name, Piece(offsets, sizes, functools.partial(_read, file, name)))

    def read(self, name: str, region: Region) -> Tensor:
        return assemble(name, self.pieces[name].values(), region, self.folder)

    def _add(self, name: str, piece: Piece) -> None:
        ends = tuple(map(sum, zip(piece.offsets, piece.sizes, strict=False)))
        self.shapes[name] = tuple(map(max, ends, self.shapes.get(name, ends)))
        self.pieces.setdefault(name, {})[tuple(piece.offsets)] = piece


def has_safetensors(folder: Path) -> bool:
    return bool(_whole_files(folder) or _piece_files(folder))


def open_safetensors(folder: Path) -> SafetensorFiles:
    whole, pieces = _whole_files(folder), _piece_files(folder)
    if not (whole or pieces):
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights are never loaded: convert them first."
        )
    if whole:
        try:
            return SafetensorFiles(folder, whole)
        except UserError:
            # PyTorch joins them into an invalid file if the index that torchtitan took from
            # hf_assets_path names a tensor which it did not save, such as a quantiser's scales.
            if not pieces:
                raise
            log.warning("The joined safetensors of %s are invalid, so sharded/ is read.", folder)
    return SafetensorFiles(folder, pieces)


def _whole_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        try:
            names = read_json(folder / INDEX).get("weight_map", {}).values()
            return sorted({folder / Path(name).name for name in names})
        except (AttributeError, TypeError):
            raise UserError(f"{folder / INDEX} has a damaged weight_map. Copy it again.") from None
    return [*folder.glob("model.safetensors")] or sorted(folder.glob("model-*-of-*.safetensors"))


def _piece_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob(PIECES), *(folder / SHARDED).glob(PIECES)])


def _offsets(file: Path, metadata: dict[str, str]) -> dict[str, tuple[int, ...]]:
    try:
        places = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        return {name: tuple(map(int, place["saved_offsets"])) for name, place in places.items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{file} has a damaged header. Use another checkpoint.") from None


def _read(file: Path, name: str, region: Region) -> Tensor:
    with _open(file) as tensors:
        return tensors.get_slice(name)[region]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {file}: {error}. Copy or download it again.") from None
