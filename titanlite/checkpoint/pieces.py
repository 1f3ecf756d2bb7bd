"""Reads a region of a tensor that several ranks saved in pieces."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from titanlite.errors import UserError
from titanlite.nn.init import Region


class Piece(NamedTuple):
    offsets: Sequence[int]
    sizes: Sequence[int]
    read: Callable[[Region], Tensor]
    """It takes a region that counts from the piece's own corner."""


def assemble(name: str, pieces: Iterable[Piece], region: Region, folder: Path) -> Tensor:
    shape = tuple(s.stop - s.start for s in region)
    out, filled = None, 0
    for piece in pieces:
        in_piece, in_out = [], []
        for wanted, offset, size in zip(region, piece.offsets, piece.sizes, strict=True):
            start, stop = max(wanted.start, offset), min(wanted.stop, offset + size)
            in_piece.append(slice(start - offset, stop - offset))
            in_out.append(slice(start - wanted.start, stop - wanted.start))
        if all(overlap.start < overlap.stop for overlap in in_piece):
            part = piece.read(tuple(in_piece))
            if part.shape == shape:
                return part
            if out is None:
                out = part.new_empty(shape)
            out[tuple(in_out)] = part
            filled += part.numel()
    if out is None or filled != out.numel():
        raise UserError(f"{folder} holds only a part of {name}. Use another checkpoint.")
    return out
