"""Runs a command as if this machine had GPUs. CONTRIBUTING.md says what that shows."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.dry_gpu import stream_order
from tests.dry_gpu.build import CACHE, LIBRARY, SetupError, build

CARDS = ("h100", "a100", "b200", "rtx4090")
HERE = Path(__file__).resolve().parent
FAULTS_SHOWN = 10


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/dry_gpu.sh", description=__doc__)
    add = parser.add_argument
    add("--card", choices=CARDS, default="h100", help="default: h100")
    add("--cards", type=int, default=1, metavar="N", help="on the node (default: 1)")
    add("--values", action="store_true", help="compute every result, on the CPU")
    add("--shuffle-sums", action="store_true", help="have NCCL add the ranks' parts in any order")
    add("--old-driver", action="store_true", help="have cards that this PyTorch cannot use")
    watch = parser.add_mutually_exclusive_group().add_argument
    watch("--count", type=Path, metavar="RUN", help="count rank 0's steps into RUN/dry_steps.jsonl")
    watch("--check-streams", action="store_true", help="fail on a race between streams")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a command to run, such as ./run_train.sh.")
    if args.cards < 1:
        parser.error("--cards should be at least 1.")
    if args.shuffle_sums and not args.values:
        parser.error("--shuffle-sums needs --values, without which nothing is added.")
    return args


def environment(args: argparse.Namespace, library: Path, scratch: Path) -> dict[str, str]:
    def before(variable: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))

    defaults = {
        # The dry GPU times nothing, so what is tuned on it must not reach a real card's cache.
        "TORCHINDUCTOR_CACHE_DIR": library / "inductor",
        # Ranks share their kernels, and start no pools of compilers, since cores are few.
        "TRITON_CACHE_DIR": CACHE / "triton",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
    }
    settings = {
        "LD_PRELOAD": before("LD_PRELOAD", library / LIBRARY),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", library),
        "PYTHONPATH": before("PYTHONPATH", HERE / "startup", HERE.parents[1]),
        "TRITON_LIBCUDA_PATH": library,
        "DRY_GPU_CARD": args.card,
        "DRY_GPU_CARDS": args.cards,
        "DRY_GPU_MAIL": scratch,
        "DRY_GPU_VALUES": 1 if args.values else None,
        "DRY_GPU_SHUFFLE_SUMS": 1 if args.shuffle_sums else None,
        "DRY_GPU_OLD_DRIVER": 1 if args.old_driver else None,
        "DRY_GPU_RUN": args.count and args.count.resolve(),
        "DRY_GPU_TRACES": scratch if args.check_streams else None,
    }
    merged = defaults | os.environ | settings
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(command: list[str], variables: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=variables)
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}.") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
    signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    status = process.wait()
    return status if status >= 0 else 128 - status


def check_streams(folder: Path) -> int:
    traces = [path for path in sorted(folder.glob("*.trace")) if path.stat().st_size]
    if not traces:
        raise SetupError("--check-streams found nothing to check: no process used the GPU.")
    failed = False
    for path in traces:
        with path.open() as lines:
            faults = stream_order.check(lines)
        failed |= bool(faults)
        print(f"dry GPU: {len(faults)} stream-order fault(s) in {path.stem}", file=sys.stderr)
        for fault in faults[:FAULTS_SHOWN]:
            print(f"  {fault}", file=sys.stderr)
    return int(failed)


def main() -> int:
    args = parse()
    try:
        with tempfile.TemporaryDirectory(prefix="dry-gpu-") as scratch:
            status = run(args.command, environment(args, build(), Path(scratch)))
            return status or (check_streams(Path(scratch)) if args.check_streams else 0)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
