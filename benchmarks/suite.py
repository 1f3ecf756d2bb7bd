"""Measures a part of the suite, on a CPU or a GPU, and writes a JSON file for each case.

It exits with 1 if a stack fails. A peer that is not installed is only skipped.
`python -m benchmarks tables` prints the files, and docs/performance.md has the method.
"""

import argparse
import time

import torch

from benchmarks import results, tables
from benchmarks.arguments import add_results_folder, positive
from benchmarks.parts import budget, counts, loop, lora, saved, scaling, shipped, side_by_side
from benchmarks.stacks import STACKS
from benchmarks.workloads import FAMILIES, MODES, Selection, Setup, on_dry_gpu

CASES = {
    "step": side_by_side.step_cases,
    "layer": side_by_side.layer_cases,
    "budget": budget.cases,
    "saved": saved.cases,
    "scaling": scaling.cases,
    "loop": loop.cases,
    "lora": lora.cases,
    "counts": counts.cases,
    "shipped": shipped.cases,
}
DRY = ["counts", "shipped"]
ALL = [part for part in CASES if part not in DRY]


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    add_results_folder(parser)
    add = parser.add_argument
    add("--tiny", action="store_true", help="shapes that take seconds, to check the benchmark")
    add("--rounds", type=positive, help="timed steps of each stack (default: 9, or 2 with --tiny)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU only")
    add = parser.add_argument_group("for step, layer and counts").add_argument
    add(
        "--families",
        nargs="+",
        choices=FAMILIES,
        default=FAMILIES,
        help="also for lora and shipped",
    )
    add("--modes", nargs="+", choices=MODES, help="default: both, or eager with --tiny")
    add("--stacks", nargs="+", choices=STACKS, default=STACKS)
    add("--no-autotune", action="store_true", help="skip torchtitan's tuning of flex attention")
    args = parser.parse_args(words)
    if args.part in DRY and not (args.device == "cuda" and on_dry_gpu()):
        parser.error(
            f"{args.part} needs the dry GPU. Run: scripts/dry_gpu.sh python -m benchmarks {args.part}"
        )
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none.")
    return args


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    args = _parse(parser, words)
    on_gpu = args.device == "cuda"
    setup = Setup(
        torch.device("cuda", 0) if on_gpu else torch.device("cpu"),
        getattr(torch, args.dtype or ("bfloat16" if on_gpu else "float32")),
        args.tiny,
        args.rounds or (2 if args.tiny else 9),
        autotune=not (args.no_autotune or args.tiny),
    )
    modes = args.modes or (["eager"] if args.tiny else MODES)
    selection = Selection(args.families, modes, args.stacks)
    failed = False
    for part in ALL if args.part == "all" else [args.part]:
        for case, measure in CASES[part](setup, selection):
            print(f"{part}: {case}", flush=True)
            start = time.perf_counter()
            result = results.write(args.out, part, case, setup, measure())
            failed |= any("failed" in found for found in result.get("stacks", {}).values())
            print(f"{tables.render(part, [result])}\n  took {time.perf_counter() - start:.0f} s\n")
            if on_gpu:
                torch.cuda.empty_cache()
    return int(failed)
