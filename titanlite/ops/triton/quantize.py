"""Launches a kernel that makes values, so that they come out in each 8-bit form that is wanted.

MXFP8 needs one pass. So does FP8 by rows, where a kernel reads a row twice in a row. FP8's other
scales depend on rows that other programs make, so a first pass finds the largest magnitudes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from titanlite.ops.quant.formats import E4M3, MX_BLOCK, Quantized, fp8_scale
from titanlite.ops.triton import launch, quantize_kernels
from titanlite.ops.triton.quantize_kernels import Stores

RUN = quantize_kernels.RUN.value


class Groups(NamedTuple):
    """Rows in groups, each of whole runs. A group is an expert's sorted rows, or its weight's."""

    rows: int
    ends: Tensor
    owners: Tensor | None
    """Each run's group. Only FP8 by columns needs it."""
    height: int
    """This many rows are transposed together."""


class Wanted(NamedTuple):
    width: int
    high: bool = False
    rows: bool = False
    columns: bool = False
    peaks: Tensor | None = None
    """The largest magnitudes, if they are known. They broadcast to [groups, width]."""


class Forms(NamedTuple):
    """The same values in each form that was wanted. Rows past the last group's hold anything."""

    high: Any
    rows: Any
    columns: Any
    """Its data is [rows / height, width, height]."""


class Maker(NamedTuple):
    """A kernel with its arguments before the `Stores`. The first of them is in the compute dtype."""

    kernel: Any
    inputs: tuple[Any, ...]
    constants: dict[str, Any]


def quantized(maker: Maker, groups: Groups, recipe: str, *wanted: Wanted) -> list[Forms]:
    """Return the forms of each of the kernel's results."""
    like: Tensor = maker.inputs[0]
    stores = [_allocate(each, groups, recipe, like) for each in wanted]
    peaks, last_pass = [each.peaks for each in wanted], stores
    if any(_lacks_peaks(each, recipe) for each in wanted):
        first_pass = [
            out._replace(columns=None, peaks=like.new_empty(groups.rows // RUN, each.width))
            if _lacks_peaks(each, recipe)
            else out
            for each, out in zip(wanted, stores, strict=True)
        ]
        if recipe == "tensorwise":
            first_pass = [out._replace(rows=None) for out in first_pass]
        _launch(maker, groups, recipe, first_pass)
        peaks = [_peaks_by_group(out.peaks, groups.ends, recipe) for out in first_pass]
        last_pass = [
            out._replace(high=None, rows=None if done.rows is not None else out.rows)
            for out, done in zip(stores, first_pass, strict=True)
        ]
    last_pass = [
        _with_scales(out, each, largest, groups, recipe)
        for out, each, largest in zip(last_pass, wanted, peaks, strict=True)
    ]
    _launch(maker, groups, recipe, last_pass)
    return [
        Forms(
            out.high,
            None if out.rows is None else Quantized(out.rows, last.row_scales),
            None if out.columns is None else Quantized(out.columns, last.column_scales),
        )
        for out, last in zip(stores, last_pass, strict=True)
    ]


def _lacks_peaks(wanted: Wanted, recipe: str) -> bool:
    needs_them = {"rowwise": wanted.columns, "tensorwise": wanted.columns or wanted.rows}
    return needs_them.get(recipe, False) and wanted.peaks is None


def _allocate(wanted: Wanted, groups: Groups, recipe: str, like: Tensor) -> Stores:
    """Allocate all that the kernel writes."""
    rows, width, height = groups.rows, wanted.width, groups.height
    out = Stores(high=like.new_empty(rows, width) if wanted.high else None)
    if wanted.rows:
        out = out._replace(rows=like.new_empty(rows, width, dtype=E4M3))
        if recipe == "mxfp8":
            out = out._replace(
                row_scales=like.new_empty(rows, width // MX_BLOCK, dtype=torch.uint8)
            )
        elif recipe == "rowwise":
            out = out._replace(row_scales=like.new_empty(rows, 1, dtype=torch.float32))
    if wanted.columns:
        out = out._replace(columns=like.new_empty(rows // height, width, height, dtype=E4M3))
        if recipe == "mxfp8":
            shape = rows // height, width, height // MX_BLOCK
            out = out._replace(column_scales=like.new_empty(shape, dtype=torch.uint8))
    return out


def _with_scales(
    out: Stores, wanted: Wanted, peaks: Tensor | None, groups: Groups, recipe: str
) -> Stores:
    """Add the scales that the kernel is given."""
    if peaks is None or recipe == "mxfp8":
        return out
    scales = fp8_scale(peaks, E4M3, power_of_two=recipe == "rowwise")
    if wanted.columns:
        out = out._replace(column_scales=scales.expand(len(groups.ends), wanted.width).contiguous())
    if wanted.rows and recipe == "tensorwise":
        # The matmuls take only a scale for each row. Groups have their own only if they are equal.
        by_row = scales.view(-1, 1).expand(-1, groups.rows // scales.numel())
        out = out._replace(row_scales=by_row.contiguous().view(-1, 1))
    return out


def _peaks_by_group(of_runs: Tensor | None, ends: Tensor, recipe: str) -> Tensor | None:
    if of_runs is None:
        return None
    width = of_runs.shape[1]
    peaks = of_runs.new_empty(len(ends), width, dtype=torch.float32)
    tile = launch.row_tile(16, 128, peaks)
    grid = cdiv(width, tile["BN"]), len(ends)
    launch.run(quantize_kernels.peak_kernel, grid, (of_runs, ends, peaks), {"N": width, **tile})
    return peaks.amax() if recipe == "tensorwise" else peaks


def _launch(maker: Maker, groups: Groups, recipe: str, stores: Sequence[Stores]) -> None:
    # A short tile is still in the cache for its second reading. Columns need a tall one.
    rows, columns = 4, 512
    if any(out.columns is not None for out in stores):
        rows, columns = 64, 64
    elif any(out.peaks is not None for out in stores):
        rows, columns = RUN, 256
    tile = launch.row_tile(rows, columns, maker.inputs[0])
    launch.run(
        maker.kernel,
        (cdiv(groups.rows, tile["BM"]),),
        (*maker.inputs, *stores, groups.owners, groups.ends, len(groups.ends), groups.height),
        {**maker.constants, "RECIPE": recipe, **tile, "num_warps": rows * columns // 512},
    )
