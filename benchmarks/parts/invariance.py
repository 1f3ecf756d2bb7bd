"""Counts what debug.layout_invariant costs the shipped jobs, on one rank of eight on the dry GPU.

Each job runs as its file has it, or with the recomputation that start-up would advise for it to fit
an H100, a replayed step included. docs/performance.md has the table. Run it as:

  scripts/dry_gpu.sh python -m benchmarks invariance
"""

import argparse
import itertools

from benchmarks.arguments import OVERRIDES, positive
from benchmarks.markdown import Row, print_rows
from benchmarks.parts.counts import ALWAYS_CLIP
from benchmarks.parts.shipped import CONFIGS, FOLDER, RANKS
from benchmarks.workloads import on_dry_gpu
from tests.dry_gpu.counts import step_cost
from tests.support.first_rank import first_rank
from titanlite import load_config
from titanlite.config import keys
from titanlite.errors import UserError
from titanlite.plan.cards import CARDS
from titanlite.plan.estimate import estimate_with_room_used, job_on
from titanlite.plan.invariance import more_recompute
from titanlite.runtime.device import GIB

CARD = CARDS["h100"]
MODES = {
    "compiled": "--compile.enable",
    "eager": "--compile.no-enable",
    "invariant": "--debug.layout_invariant",
}


def measure(name: str, mode: str, microbatches: int, overrides: list[str]) -> Row:
    config = load_config(FOLDER / f"{name}.toml", [ALWAYS_CLIP, MODES[mode], *overrides])
    rows = RANKS * microbatches * config.training.local_batch_size
    job = job_on(CARD, keys.updated(config, {"training.global_batch_size": rows}), RANKS)
    if not (plan := estimate_with_room_used(job, CARD)).always_fits:
        if not (found := more_recompute(job, CARD)):
            raise UserError(
                f"{name}, {mode}, does not fit {RANKS} x {CARD.name} however it recomputes."
            )
        job = job.updated(found.changes)
        plan = estimate_with_room_used(job, CARD) if job.could_keep else found.plan
    with first_rank(job.requested, RANKS, plan.keeps) as (_, step):
        cost = step_cost(step)
    recompute, replay = job.config.activation_checkpoint, plan.replay_peak_tensor_bytes
    return {
        "Config": name,
        "Microbatches": str(microbatches),
        "Mode": mode,
        "Recompute": recompute.selective_ac_option
        if recompute.mode == "selective"
        else recompute.mode,
        "Launches": f"{cost['launches']:,}",
        "Waits": str(cost["waits"]),
        "Moved, GiB": f"{cost['moved_gib']:,.1f}",
        "Sent, GiB": f"{sum(cost['sent_gib'].values()):,.1f}",
        "Peak allocated, GiB": f"{cost['allocated_gib']:.1f}",
        "Peak reserved, GiB": f"{cost['reserved_gib']:.1f}",
        "Planned peak, GiB": f"{plan.peak_tensor_bytes / GIB:.1f}",
        "Planned replay, GiB": f"{replay / GIB:.1f}" if replay else "",
    }


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    add = parser.add_argument
    add("--families", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        default=["eager", "invariant"],
        help="default: the last two",
    )
    add(
        "--microbatches",
        nargs="+",
        type=positive,
        default=[1],
        help="on each rank (default: 1)",
    )
    args, overrides = parser.parse_known_args(words)
    if not on_dry_gpu():
        parser.error(
            "invariance needs the dry GPU. Run: scripts/dry_gpu.sh python -m benchmarks invariance"
        )
    cases = itertools.product(args.families, args.microbatches, args.modes)
    print_rows(measure(CONFIGS[family], mode, count, overrides) for family, count, mode in cases)
    return 0
