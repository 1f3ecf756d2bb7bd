"""Throws an everyday accident at a run on two ranks, and then runs the same command again.

A seed picks the accident and its moment: a stop signal, a closed output, a full disk for one of the
run's files, or a deleted cache. A signal must save the step that it interrupts, and no side channel
may end the run. The second launch must leave an unbroken run's losses, records, checkpoint and
export, bit for bit. No real disk is filled.
"""

import argparse
import functools
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.accidents import checks, forks, launches
from benchmarks.accidents.kinds import draw_accident
from titanlite.errors import RunFailure

STEPS = 7
JOB = f"""
    --model.args.dim=32 --model.args.head_dim=8 --model.args.moe_inter_dim=16
    --model.args.n_layers=1 --training.seq_len=16 --training.local_batch_size=2
    --training.steps={STEPS} --training.dataset_path=../text.txt --job.dump_folder=run
    --job.save_config_file=saved.json --lr_scheduler.warmup_steps=2 --metrics.log_freq=1
    --checkpoint.interval=3 --checkpoint.last_save_in_hf --debug.deterministic
    --validation.freq=4 --validation.steps=1 --validation.seq_len=16 --validation.local_batch_size=2
""".split()


@functools.cache
def unbroken_run(folder: Path, mode: str) -> tuple[Path, list[list[str]]]:
    """Return its run folder, and each rank's calls."""
    own = _new(folder / f"unbroken-{mode}")
    return own / "run", launches.run_noting_calls(own, _words(mode))


def survives(folder: Path, seed: int) -> bool:
    """Every third seed saves in the background."""
    mode = "disabled" if seed % 3 else "async"
    unbroken, calls = unbroken_run(folder, mode)
    accident, own = draw_accident(seed, calls), _new(folder / f"seed-{seed}")
    outcomes = []
    try:
        outcomes.append(launches.run_into(accident, own, _words(mode)))
        checks.check_accident(accident, outcomes[0], own / "run", STEPS)
        outcomes.append(launches.run_through(own, _words(mode)))
        checks.check_rerun(outcomes[1], own / "run", unbroken)
    except RunFailure as failure:
        print(f"seed {seed}: {accident}: FAILED: {failure}")
        for number, (status, output) in enumerate(outcomes, 1):
            print(f"Launch {number} exited with {status}, after this:\n{output}")
        return False
    print(f"seed {seed}: {accident}: exit status {outcomes[0].status}, and all is whole")
    return True


def _words(mode: str) -> list[str]:
    return [*JOB, f"--checkpoint.async_mode={mode}"]


def _new(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100), help="default: 0 to 99")
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    args = parser.parse_args(words)
    began = time.monotonic()
    forks.get_ready()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(2000)))
        passed = sum(survives(folder, seed) for seed in args.seeds)
    print(f"{passed} of {len(args.seeds)} seeds passed, in {time.monotonic() - began:.0f} s.")
    return 0 if passed == len(args.seeds) else 1
