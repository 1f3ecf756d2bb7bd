"""The peak bytes of one wide 8-bit layer, with and without each gradient.

Forward and backward are traced on fake tensors along a GPU's path, so this needs no GPU.
"""

import itertools
import sys
import weakref
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from titanlite.ops.quantize import Precision
from titanlite.ops.quantized_linear import quantized_linear

TOKENS, INPUTS, OUTPUTS = 16384, 8192, 22528
RECIPES = ("tensorwise", "rowwise", "mxfp8")


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that operators made."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in self.alive:
                    self.alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def peak_bytes(recipe: str, trains: bool, input_gradient: bool) -> int:
    """Counts the weight, the input while the layer holds it, and the output's gradient."""
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device": "meta"}
    with FakeTensorMode(), Peak() as seen:
        weight = torch.empty(OUTPUTS, INPUTS, requires_grad=trains, **options)
        source = torch.empty((), requires_grad=input_gradient, **options)
        out = quantized_linear(source.expand(TOKENS, INPUTS).clone(), weight, Precision(recipe))
        if out.requires_grad:
            out.backward(torch.empty_like(out))
    return seen.peak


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
