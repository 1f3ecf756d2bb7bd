"""Counts what the default statistics add to 100 steps of the shipped jobs, on the dry GPU."""

import argparse
import gc
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.arguments import OVERRIDES
from benchmarks.markdown import Row, print_rows
from benchmarks.parts.shipped import FOLDER, RANKS
from benchmarks.workloads import on_dry_gpu
from titanlite import load_config
from titanlite.config.schema import Config

CONFIGS = ("llama3_8b", "deepseek_v3_16b", "gpt_oss_20b")


def step_costs(config: Config, ranks: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the counts of an ordinary step, and of one that gets a line in layers.jsonl."""
    from tests.dry_gpu.counts import step_cost
    from tests.support.first_rank import first_rank

    with first_rank(config, ranks) as (state, step):
        ordinary = step_cost(step)
        state.watch.freq = min(state.watch.freq, 1)
        return ordinary, step_cost(step)


def _rows(names: list[str], flags: list[str]) -> Iterator[Row]:
    for name in names:
        freq = load_config(FOLDER / f"{name}.toml", flags).metrics.layer_stats_freq
        costs: list[dict[str, Any]] = []
        for more in ["--metrics.layer_stats_freq=0"], []:
            costs += step_costs(load_config(FOLDER / f"{name}.toml", flags + more), RANKS)
            gc.collect()
            torch.cuda.empty_cache()
        without, _, ordinary, recorded = (each["moved_gib"] for each in costs)
        added = ((freq - 1) * ordinary + recorded) / (freq * without) - 1
        yield {
            "Config": name,
            "Moved, GiB": f"{without:.1f} / {ordinary:.1f} / {recorded:.1f}",
            f"Added in {freq} steps": f"{added:.2%}",
            "Launches": " / ".join(f"{costs[n]['launches']:,}" for n in (0, 2, 3)),
            "Waits": " / ".join(str(costs[n]["waits"]) for n in (0, 2, 3)),
        }


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    parser.add_argument("--configs", nargs="+", choices=CONFIGS, default=CONFIGS)
    args, flags = parser.parse_known_args(words)
    if not on_dry_gpu():
        parser.error("this needs the dry GPU. Run it through scripts/dry_gpu.sh")
    print_rows(_rows(args.configs, ["--compile.enable", *flags]))
    return 0
