"""Sets up the dry GPU, with the options that it was given, in each Python process, once it imports PyTorch."""

import contextlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

for_good = contextlib.ExitStack()


def turn_on() -> None:
    from tests.dry_gpu import compiling

    for_good.enter_context(compiling.folding_on_the_cpu())
    for_good.enter_context(compiling.taking_turns())
    for_good.enter_context(compiling.tuning_nothing())
    if "DRY_GPU_VALUES" in os.environ:
        from tests.dry_gpu.values import computing

        for_good.enter_context(computing())
    elif "RANK" in os.environ:
        from tests.dry_gpu.pipelines import shapes_are_given

        for_good.enter_context(shapes_are_given())
    if folder := os.environ.get("DRY_GPU_TRACES"):
        from tests.dry_gpu.accesses import recording

        name = f"rank {os.environ.get('RANK', 0)}, process {os.getpid()}.trace"
        for_good.enter_context(recording(Path(folder, name)))
    # The launcher has no rank, and takes no steps.
    if (run := os.environ.get("DRY_GPU_RUN")) and os.environ.get("RANK", "0") == "0":
        from tests.dry_gpu.counts import following

        for_good.enter_context(following(Path(run)))


class AfterTorch:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_then_turn_on(module: ModuleType) -> None:
            load(module)
            turn_on()

        spec.loader.exec_module = load_then_turn_on
        # The caller may only be asking whether PyTorch is there, and import it later.
        sys.meta_path.insert(0, self)
        return spec


sys.meta_path.insert(0, AfterTorch())
