"""Tile sizes, which come from a table and are never timed in a run, and the launch itself."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

TABLE = Path(__file__).with_name("tiles.json")
FIELDS = ("BM", "BN", "BK", "num_warps", "num_stages")
FP32_TILE = (64, 32, 32, 4, 2)
INTERPRETER_TILE = (128, 128, 128, 4, 1)


def run(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Launch a kernel. Every launch goes through here, with outputs that the caller allocated."""
    kernel[grid](*arguments, **constants)


def contiguous(*tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


def architecture(device: torch.device) -> str:
    """Return the table's row for a card. sm_89 has the least shared memory, so it suits any other."""
    if device.type == "cpu":
        return "interpreter"
    capability = torch.cuda.get_device_capability(device)
    if capability[0] in (9, 10):
        return f"sm_{capability[0]}0"
    return "sm_80" if capability == (8, 0) else "sm_89"


@functools.cache
def table() -> dict[str, dict[str, dict[str, list[int]]]]:
    return json.loads(TABLE.read_text())


def lanes(experts: int) -> int:
    """Up to 256 experts share one binary, so the start-up check runs the one that trains."""
    return max(256, 1 << (experts - 1).bit_length())


def row_tile(rows: int, columns: int, like: torch.Tensor) -> dict[str, int]:
    """Return a tile for a kernel with no matmul. The interpreter is faster with fewer programs."""
    return {"BM": 128 if like.is_cpu else rows, "BN": columns}


def tile(kernel: str, n: int, k: int, like: torch.Tensor) -> dict[str, int]:
    """Return the entry for this shape, written "NxK", or else the kernel's default."""
    arch = architecture(like.device)
    chosen: Sequence[int] = FP32_TILE
    if arch == "interpreter":
        chosen = INTERPRETER_TILE
    elif like.itemsize == 2:
        entries = table()[arch][kernel]
        chosen = entries.get(f"{n}x{k}", entries["default"])
    return dict(zip(FIELDS, chosen, strict=True))


def attention_tile(kernel: str, width: int, like: torch.Tensor) -> dict[str, int]:
    """Return the first entry that is for heads of at least this width. Attention has no BK."""
    arch = architecture(like.device)
    chosen: Sequence[int] = (128, 64, 4, 1) if arch == "interpreter" else (32, 32, 4, 1)
    if arch != "interpreter" and like.itemsize == 2:
        entries = table()[arch][f"attention_{kernel}"]
        chosen = next(entry for widest, entry in entries.items() if width <= int(widest))
    return dict(zip(("BM", "BN", "num_warps", "num_stages"), chosen, strict=True))
