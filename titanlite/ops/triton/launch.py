"""Tile sizes, which come from a table and are never timed in a run, and the launch itself."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

TABLE = Path(__file__).with_name("tiles.json")
FIELDS = ("BM", "BN", "BK", "num_warps", "num_stages")
FP32_TILE = (64, 32, 32, 4, 2)
INTERPRETER_TILE = (128, 128, 128, 4, 1)

Launch = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]
"""Takes a kernel, its grid, its arguments and its constants. Tests pass one that only compiles."""


def launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    # A trace on meta or fake tensors needs only the outputs, which the caller has allocated.
    if arguments[0].untyped_storage().device.type != "meta":
        kernel[grid](*arguments, **constants)


def architecture(device: torch.device) -> str:
    """The table's row for a card. sm_89 has the least shared memory, so it suits any other."""
    if device.type == "cpu":
        return "interpreter"
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 9)
    if capability[0] in (9, 10):
        return f"sm_{capability[0]}0"
    return "sm_80" if capability == (8, 0) else "sm_89"


@functools.cache
def table() -> dict[str, dict[str, dict[str, list[int]]]]:
    return json.loads(TABLE.read_text())


def tile(arch: str, kernel: str, n: int, k: int, dtype: torch.dtype) -> dict[str, int]:
    """The entry for this shape, written "NxK", or else the kernel's default."""
    chosen: Sequence[int] = FP32_TILE
    if arch == "interpreter":
        chosen = INTERPRETER_TILE
    elif dtype.itemsize == 2:
        entries = table()[arch][kernel]
        chosen = entries.get(f"{n}x{k}", entries["default"])
    return dict(zip(FIELDS, chosen, strict=True))
