"""Counts the peak bytes of one wide 8-bit layer, with and without each gradient.

docs/quantization.md has the table. MXFP8 needs Blackwell, so on a machine without one, run:

  scripts/dry_gpu.sh --card b200 python -m benchmarks frozen
"""

import argparse
import itertools
from typing import Any

import torch

from benchmarks.markdown import Row, print_rows
from titanlite.ops.devices import use_gpu
from titanlite.ops.quant.formats import Precision, native_recipes
from titanlite.ops.quant.linear import quantized_linear

TOKENS, INPUTS, OUTPUTS = 16384, 8192, 22528
RECIPES = ("tensorwise", "rowwise", "mxfp8")


def peak_bytes(recipe: str, trains: bool, input_gradient: bool) -> int:
    """The peak includes the weight, the input while the layer holds it, and the output's gradient."""
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device": "cuda"}
    small = torch.ones(128, 128, requires_grad=True, **options)
    # A first pass makes cuBLAS's workspaces.
    quantized_linear(small, small, Precision(recipe)).backward(small)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weight = torch.empty(OUTPUTS, INPUTS, requires_grad=trains, **options)
    source = torch.empty((), requires_grad=input_gradient, **options)
    out = quantized_linear(source.expand(TOKENS, INPUTS).clone(), weight, Precision(recipe))
    if out.requires_grad:
        out.backward(torch.empty_like(out))
    return torch.cuda.max_memory_allocated() - before


def _row(trains: bool, input_gradient: bool, recipes: list[str]) -> Row:
    return {
        "Weight": "trains" if trains else "frozen",
        "Input's gradient": "needed" if input_gradient else "not needed",
    } | {recipe: f"{peak_bytes(recipe, trains, input_gradient) / 1e6:,.0f}" for recipe in recipes}


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.parse_args(words)
    native = native_recipes(torch.device("cuda"), grouped=False) if use_gpu() else ()
    if not (recipes := [recipe for recipe in RECIPES if recipe in native]):
        parser.error(
            "frozen needs a GPU with 8-bit formats. Run: scripts/dry_gpu.sh --card b200 python -m "
            "benchmarks frozen"
        )
    print(f"{TOKENS:,} tokens, {INPUTS:,} -> {OUTPUTS:,}. Peaks are in MB.")
    print(f"An 8-bit copy of the output's gradient is {TOKENS * OUTPUTS / 1e6:,.0f} MB.\n")
    cases = itertools.product((True, False), repeat=2)
    print_rows(_row(trains, needed, recipes) for needed, trains in cases)
    return 0
