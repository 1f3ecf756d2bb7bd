"""Kills a run with SIGKILL at seeded moments, and checks that the same command always recovers.

Kills come in chains: each hits the rerun after the one before, and a last rerun goes to the end.
After every launch, the losses and checkpoints on disk must be an unbroken run's, bit for bit.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import ROOT
from benchmarks.arguments import positive
from benchmarks.processes import kill_all, logged_steps, require, wait_until
from titanlite.checkpoint import store
from titanlite.checkpoint.dcp import DcpTensors

INTERVAL = 4
STEPS_BETWEEN_KILLS = 6
KINDS = [
    ("a save", "one rank"),
    ("a step", "the launcher"),
    ("a save", "everything"),
    ("a step", "one rank"),
    ("a save", "the launcher"),
    ("a step", "everything"),
    ("start-up", "everything"),
]
JOB = f"""
    --model.args.dim=32 --model.args.head_dim=8 --model.args.moe_inter_dim=16
    --moe.bias_update_rate=0.01 --training.seq_len=16 --training.local_batch_size=4
    --training.spike_factor=1.2 --training.spike_window=4 --training.max_skipped_steps=1000
    --training.dataset_path=../text.txt --training.data_cache=../cache --job.dump_folder=.
    --lr_scheduler.warmup_steps=2 --checkpoint.interval={INTERVAL} --debug.deterministic
    --metrics.no-enable-tensorboard --validation.no-enable --job.sample_prompt=None
""".split()


class Kill(NamedTuple):
    during: str
    victim: str
    after_step: int
    delay_s: float
    rank: int


def plan(seed: int, chain: int, kills: int) -> list[Kill]:
    draw = random.Random(f"{seed}/{chain}")
    planned = []
    for n in range(kills):
        during, victim = KINDS[(chain * kills + n) % len(KINDS)]
        step = n * STEPS_BETWEEN_KILLS + draw.randint(1, STEPS_BETWEEN_KILLS)
        delay_s = draw.uniform(0, 3 if during == "start-up" else 0.15)
        planned.append(Kill(during, victim, step, delay_s, draw.randrange(2)))
    return planned


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def history(run: Path) -> list[tuple[int, float, float, bool]]:
    lines = logged_steps(run)
    return [(line["step"], line["loss"], line["grad_norm"], line["skipped"]) for line in lines]


def contents(checkpoint: Path) -> dict[str, object]:
    """Return every tensor's bytes, and the rest of the state."""
    tensors = DcpTensors(checkpoint)
    state = store.read_state(checkpoint)
    del state["run"]  # It names the run and its folder.
    return state | {
        name: tensors.read(name, tuple(slice(0, n) for n in shape)).numpy().tobytes()
        for name, shape in tensors.shapes.items()
    }


def launch(run: Path, flags: list[str], kill: Kill | None = None) -> None:
    """Run the command on two ranks, to its end or to the kill."""
    run.mkdir(exist_ok=True)
    log, saved = run / "output.log", store.saved_steps(run / "checkpoint")
    env = os.environ | {"PYTHON": sys.executable, "NGPU": "2", "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as stream:
        command = [str(ROOT / "run_train.sh"), *JOB, *flags]
        job = subprocess.Popen(command, cwd=run, env=env, stdout=stream, stderr=stream)
    launcher = psutil.Process(job.pid)
    ranks: list[psutil.Process] = []

    def reach(condition: Callable[[], object], what: str) -> None:
        wait_until(lambda: job.poll() is not None or condition(), what)
        require(job.poll() is None, f"the job ended before {what}:\n{log.read_text()}")

    def stepped_past(step: int) -> bool:
        # Until its first step is shown, the records may still be those of the launch before.
        return "step: " in log.read_text() and len(history(run)) >= step

    def saving() -> bool:
        return any(partial not in stale for partial in run.glob("checkpoint/.step-*.partial"))

    try:
        if kill:
            reach(lambda: "gloo process" in log.read_text(), "the launcher's checks")
            reach(lambda: len(launcher.children()) == 2, "the ranks' start")
            ranks = launcher.children()
            if kill.during != "start-up":
                reach(lambda: stepped_past(kill.after_step), f"step {kill.after_step}")
            if kill.during == "a save":
                stale = set(run.glob("checkpoint/.step-*.partial"))
                reach(saving, "a save")
            time.sleep(kill.delay_s)
            victims = {"one rank": [ranks[kill.rank]], "the launcher": [launcher]}
            kill_all(victims.get(kill.victim, [launcher, *ranks]))
        wait_until(lambda: job.poll() is not None and not any(map(alive, ranks)), "the job's end")
    finally:
        if job.poll() is None:
            ranks = launcher.children()
        kill_all([launcher, *ranks])
    output = log.read_text()
    require((job.wait() != 0) == bool(kill), f"the exit status is {job.returncode}:\n{output}")
    if saved and "step: " in output:
        require(f"Resuming from checkpoint/step-{saved[-1]}." in output, f"no resume:\n{output}")


def check(run: Path, unbroken: Path) -> None:
    found, saved = history(run), store.saved_steps(run / "checkpoint")
    require(found == history(unbroken)[: len(found)], f"the metrics of {run} differ")
    require(len(found) >= max(saved, default=0), f"the metrics of {run} end before its checkpoint")
    for step in saved:
        ours, theirs = (each / f"checkpoint/step-{step}" for each in (run, unbroken))
        require(not store.damage(ours), f"{ours} is damaged")
        require(contents(ours) == contents(theirs), f"{ours} differs")


def run_chain(folder: Path, seed: int, chain: int, kills: int) -> None:
    """Even chains save in the background, and odd ones block."""
    steps = kills * STEPS_BETWEEN_KILLS + 6 * INTERVAL
    unbroken, run = folder / f"unbroken-{steps}", folder / f"chain-{chain}"
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(2000)))
    if len(history(unbroken)) != steps:
        shutil.rmtree(unbroken, ignore_errors=True)
        launch(unbroken, [f"--training.steps={steps}", "--checkpoint.keep_latest_k=0"])
    mode = "disabled" if chain % 2 else "async"
    flags = [f"--training.steps={steps}", f"--checkpoint.async_mode={mode}"]
    shutil.rmtree(run, ignore_errors=True)
    for kill in plan(seed, chain, kills):
        launch(run, flags, kill)
        check(run, unbroken)
        cut = ", and half a checkpoint" if any(run.glob("checkpoint/.step-*.partial")) else ""
        print(
            f"chain {chain}: killed {kill.victim} during {kill.during}, leaving "
            f"{len(history(run))} steps, the checkpoints {store.saved_steps(run / 'checkpoint')}{cut}",
            flush=True,
        )
    launch(run, flags)
    check(run, unbroken)
    require(store.saved_steps(run / "checkpoint")[-1] == steps, f"{run} has not finished")
    print(f"chain {chain}: all {steps} steps equal the unbroken run's, bit for bit", flush=True)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--chains", type=int, nargs="+", default=range(10), help="default: 0 to 9")
    parser.add_argument("--kills", type=positive, default=3, help="in each chain (default: 3)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--folder", type=Path, help="keep the runs here, and reuse the unbroken one"
    )
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for chain in args.chains:
            run_chain(folder, args.seed, chain, args.kills)
    return 0
