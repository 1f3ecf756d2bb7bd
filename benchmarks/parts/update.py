"""Counts one update of deepseek_v3_16b on the first of its eight cards, on the dry GPU."""

import argparse
import gc
from collections.abc import Iterator

import torch

from benchmarks.arguments import OVERRIDES
from benchmarks.markdown import Row, print_rows
from benchmarks.parts.shipped import FOLDER, RANKS
from benchmarks.workloads import on_dry_gpu
from titanlite import load_config
from titanlite.checkpoint.stateful import split
from titanlite.parallel.shards import local
from titanlite.train.passes import forward_backward

GIB = 2**30
CASES = [
    ("AdamW", "float32", 64),
    ("AdamW", "bfloat16", 64),
    ("Muon", "float32", 64),
    ("Muon", "bfloat16", 64),
    ("Muon", "float32", 16),
]


def _row(name: str, moments: str, experts: int, flags: list[str]) -> Row:
    from tests.dry_gpu.counts import step_cost
    from tests.support.first_rank import first_rank, peak_of
    from tests.support.jobs import random_batch

    own = [f"--optimizer.name={name}", f"--optimizer.moment_dtype={moments}"]
    own += [f"--model.args.num_experts={experts}", "--compile.no-enable"]
    config = load_config(FOLDER / "deepseek_v3_16b.toml", own + flags)
    with first_rank(config, RANKS) as (state, step):
        peak = peak_of(step)
        forward_backward(state, random_batch(config, state.world, 1), {})
        cost = step_cost(lambda: state.optimizer.step(1e-5, 0.5))
        kept = sum(local(each).nbytes for each in split(state.optimizer.state_dict())[0].values())
    return {
        "Optimizer": name,
        "Moments": moments,
        "Experts": str(experts),
        "TFLOP": f"{cost['matmul_tflop']:.1f}",
        "Moved, GiB": f"{cost['moved_gib']:.1f}",
        "Launches": f"{cost['launches']:,}",
        "Waits": str(cost["waits"]),
        "State, GiB": f"{kept / GIB:.1f}",
        "Step's peak, GiB": f"{peak / GIB:.1f}",
    }


def _rows(flags: list[str]) -> Iterator[Row]:
    for case in CASES:
        yield _row(*case, flags)
        gc.collect()
        torch.cuda.empty_cache()


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    _, flags = parser.parse_known_args(words)
    if not on_dry_gpu():
        parser.error("this needs the dry GPU. Run: scripts/dry_gpu.sh python -m benchmarks update")
    print_rows(_rows(flags))
    return 0
