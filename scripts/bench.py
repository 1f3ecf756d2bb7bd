"""Measures titanlite beside torchtitan and transformers, on a CPU or a GPU.

python scripts/bench.py [PART ...]    measure, and write a JSON file for each case
python scripts/bench.py tables        print those files as Markdown

docs/performance.md has the method and the figures.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import (
    budget,
    dry_counts,
    loop,
    lora,
    results,
    saved,
    scaling,
    side_by_side,
    tables,
    workloads,
)
from benchmarks.results import Result
from benchmarks.stacks import STACKS
from benchmarks.workloads import Setup

PARTS = list(tables.ROWS)
DEFAULT_PARTS = [part for part in PARTS if part != "counts"]
MODES = ("eager", "compiled")


def cases(
    part: str, setup: Setup, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], Result]]]:
    works: dict[str, workloads.Job | workloads.Layer]
    if part in ("step", "layer"):
        if part == "step":
            works = {family: workloads.job(family, setup) for family in args.families}
        else:
            works = {"even": workloads.layer(setup), "skewed": workloads.layer(setup, skewed=True)}
        for mode, (name, work) in itertools.product(args.modes, works.items()):
            run = partial(side_by_side.measure, work, setup, mode == "compiled", args.stacks)
            yield f"{name}, {mode}", run
    elif part == "counts":
        works = {family: workloads.job(family, setup) for family in args.families}
        for name, work in (works | {"one expert layer": workloads.layer(setup)}).items():
            yield name, partial(dry_counts.measure, work, setup, args.modes, args.stacks)
    elif part == "budget":
        for function in (budget.bound, budget.growth, budget.price):
            yield function.__name__, partial(function, setup)
        yield "price, wide", partial(budget.price, setup, wide=True)
    elif part == "saved":
        for family, flavor in saved.MODELS:
            yield f"{family} {flavor}", partial(saved.measure, family, flavor)
    elif part == "scaling":
        for varied in scaling.RANGES:
            yield varied, partial(scaling.measure, setup, varied)
    elif part == "lora":
        for family in args.families[-1:] if setup.tiny else args.families:
            yield family, partial(lora.measure, workloads.job(family, setup), setup)
    else:
        yield "gpt_oss", partial(loop.measure, workloads.job("gpt_oss", setup), setup)
        if not setup.tiny:
            yield "the default job", partial(loop.measure, loop.DEFAULT_JOB, setup)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    parts = f"{', '.join(DEFAULT_PARTS)} (the default), counts (on the dry GPU), or tables"
    add("parts", nargs="*", metavar="PART", help=parts)
    add("--out", type=Path, default=Path("outputs/bench"), help="the folder of results")
    add("--docs", type=Path, help="for tables: rewrite this page's tables instead of printing")
    add("--tiny", action="store_true", help="shapes that take seconds, to check the script")
    add("--rounds", type=int, help="timed steps of each stack (default: 9, or 2 with --tiny)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU only")
    add("--families", nargs="+", choices=workloads.FAMILIES, default=workloads.FAMILIES)
    add("--modes", nargs="+", choices=MODES, help="default: both, or eager with --tiny")
    add("--stacks", nargs="+", choices=STACKS, default=STACKS)
    add(
        "--no-autotune",
        action="store_true",
        help="skip torchtitan's minutes of tuning flex kernels",
    )
    args = parser.parse_args()
    if args.parts == ["tables"]:
        if not results.read(args.out):
            parser.error(f"{args.out} holds no results. Run a part first, or change --out.")
        if args.docs and not args.docs.is_file():
            parser.error(f"--docs {args.docs} is not a file.")
    elif unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(
            f"{unknown[0]} is not a part. Name any of {', '.join(PARTS)}, or tables alone."
        )
    elif args.docs:
        parser.error("--docs goes with tables. Measure first, then run tables.")
    if "counts" in args.parts and not (args.device == "cuda" and workloads.on_dry_gpu()):
        parser.error(
            "counts needs the dry GPU. Run: scripts/dry_gpu.sh python scripts/bench.py counts"
        )
    if args.rounds is not None and args.rounds < 1:
        parser.error(f"--rounds {args.rounds} should be at least 1.")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none.")
    args.modes = args.modes or (MODES[:1] if args.tiny else MODES)
    return args


def show_tables(folder: Path, page: Path | None) -> None:
    found = results.read(folder)
    if page is not None:
        page.write_text(tables.rewrite(page.read_text(), found))
        return
    for part in PARTS:
        if text := tables.render(part, found):
            print(f"## {part}\n\n{text}\n")


def main() -> int:
    """Returns 1 if a stack failed. One that is not installed is only skipped."""
    args = parse()
    if args.parts == ["tables"]:
        show_tables(args.out, args.docs)
        return 0
    on_gpu = args.device == "cuda"
    setup = Setup(
        torch.device("cuda", 0) if on_gpu else torch.device("cpu"),
        getattr(torch, args.dtype or ("bfloat16" if on_gpu else "float32")),
        args.tiny,
        args.rounds or (2 if args.tiny else 9),
        autotune=not (args.no_autotune or args.tiny),
    )
    failed = False
    for part in args.parts or DEFAULT_PARTS:
        for case, measure in cases(part, setup, args):
            print(f"{part}: {case}", flush=True)
            start = time.perf_counter()
            result = results.write(args.out, part, case, setup, measure())
            failed |= any("failed" in found for found in result.get("stacks", {}).values())
            print(f"{tables.render(part, [result])}\n  took {time.perf_counter() - start:.0f} s\n")
            if on_gpu:
                torch.cuda.empty_cache()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
