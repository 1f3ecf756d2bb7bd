"""Keeps the suite's results, in one JSON file for each case that also names the machine."""

import contextlib
import importlib.metadata
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import Setup
from titanlite.runtime.device import device_name

Result = dict[str, Any]
Cases = Iterator[tuple[str, Callable[[], Result]]]
"""A part yields the name of each case, and a function that measures it."""


def machine(setup: Setup) -> str:
    name = device_name(setup.device)
    if setup.device.type == "cpu":
        with contextlib.suppress(OSError):
            if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
                name += f" ({model[1]})"
        name += f", {torch.get_num_threads()} threads"
    facts = [name, setup.dtype_name]
    for package in ("torch", "torchtitan", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(facts)


def write(folder: Path, part: str, case: str, setup: Setup, values: Result) -> Result:
    about = {"part": part, "case": case, "machine": machine(setup), "tiny": setup.tiny}
    untuned_flex = setup.device.type == "cuda" and not setup.autotune
    result = about | {"rounds": setup.rounds, "untuned_flex": untuned_flex} | values
    folder.mkdir(parents=True, exist_ok=True)
    name = "-".join(re.findall(r"\w+", f"{setup.device.type} {part} {case}"))
    (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    return result


def read(folder: Path) -> list[Result]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
