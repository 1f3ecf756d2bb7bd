"""The peak bytes of one wide 8-bit layer, with and without each gradient.

MXFP8 needs Blackwell: scripts/dry_gpu.sh --card b200 python scripts/frozen_bytes.py
"""

import itertools
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from titanlite.ops.quantize import Precision
from titanlite.ops.quantized_linear import quantized_linear

TOKENS, INPUTS, OUTPUTS = 16384, 8192, 22528
RECIPES = ("tensorwise", "rowwise", "mxfp8")


def peak_bytes(recipe: str, trains: bool, input_gradient: bool) -> int:
    """Counts the weight, the input while the layer holds it, and the output's gradient."""
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device": "cuda"}
    small = torch.ones(128, 128, requires_grad=True, **options)
    quantized_linear(small, small, Precision(recipe)).backward(small)  # Makes cuBLAS's workspaces.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weight = torch.empty(OUTPUTS, INPUTS, requires_grad=trains, **options)
    source = torch.empty((), requires_grad=input_gradient, **options)
    out = quantized_linear(source.expand(TOKENS, INPUTS).clone(), weight, Precision(recipe))
    if out.requires_grad:
        out.backward(torch.empty_like(out))
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    print(f"{TOKENS:,} tokens, {INPUTS:,} -> {OUTPUTS:,}. Peaks are in MB.")
    print(f"An 8-bit copy of the output's gradient is {TOKENS * OUTPUTS / 1e6:,.0f} MB.\n")
    print(f"| Weight | Input's gradient | {' | '.join(RECIPES)} |\n|---|---|---|---|---|")
    for needed, trains in itertools.product((True, False), repeat=2):
        peaks = (f"{peak_bytes(recipe, trains, needed) / 1e6:,.0f}" for recipe in RECIPES)
        case = "trains" if trains else "frozen", "needed" if needed else "not needed"
        print(f"| {' | '.join([*case, *peaks])} |")


if __name__ == "__main__":
    main()
