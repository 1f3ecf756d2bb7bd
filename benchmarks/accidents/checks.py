"""What must hold after an accident, and after the same command has run again."""

import json
import logging
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.accidents.kinds import Accident
from benchmarks.accidents.launches import Outcome
from benchmarks.parts.kill import contents, history
from benchmarks.processes import logged_steps, require
from titanlite.checkpoint import store

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns of every resume.

REPEATABLE = ("step", "loss", "grad_norm", "lr", "tokens", "validation_loss")
REPEATABLE_TAGS = ("loss_metrics/global_avg_loss", "grad_norm", "validation_metrics/loss")


def check_accident(accident: Accident, outcome: Outcome, run: Path, steps: int) -> None:
    kind, (status, output) = accident.kind, outcome
    taken, saved = len(history(run)), max(store.saved_steps(run / "checkpoint"), default=0)
    require("Traceback" not in output, "there is a traceback")
    if kind.signal:
        require(saved == taken, f"{taken} steps were taken, and {saved} saved")
        # In start-up, a rank that already catches signals may report the end of one that did not.
        lost = output.count("error: a collective failed") if accident.phase == "start-up" else 0
        require(output.count("error:") == lost, "a request to stop is called an error")
        if accident.phase != "start-up" and saved < steps:
            require(status == 0, f"the exit status is {status}")
            says_why = f"Stopped after step {saved} by a signal" in output
            require(says_why or kind.loses_output, "no reason is given")
    elif status:
        require(kind.may_fail, f"a healthy run ended with {status}")
        require(output.count("error: cannot ") == 1, "there is not one clear error")
    else:
        require(saved == steps, f"the launch exits with 0 at step {saved}")


def check_rerun(outcome: Outcome, run: Path, unbroken: Path) -> None:
    require(outcome.status == 0, f"the same command exits with {outcome.status}")
    found, expected = _left_in(run), _left_in(unbroken)
    for name in sorted(found.keys() | expected.keys()):
        require(name in found, f"{name} is missing")
        require(name in expected, f"{name} is left over")
        require(found[name] == expected[name], f"{name} is not the unbroken run's")


def _left_in(run: Path) -> dict[str, object]:
    """Return the run folder's content, without what depends on the time or on the launches."""
    left: dict[str, object] = {}
    checkpoints = [run / f"checkpoint/step-{n}" for n in store.saved_steps(run / "checkpoint")]
    for path in run.rglob("*"):
        name = path.relative_to(run)
        is_apart = name.parts[0] in ("tb", "earlier", ".lock", "launches.jsonl")
        if not is_apart and not any(map(path.is_relative_to, checkpoints)):
            left[str(name)] = path.is_file() and path.read_bytes()
    left["damage to checkpoints"] = [found for each in checkpoints for found in store.damage(each)]
    left["the last checkpoint"] = checkpoints[-1].name, contents(checkpoints[-1])
    left["metrics.jsonl"] = [[line.get(key) for key in REPEATABLE] for line in logged_steps(run)]
    left["run.json"] = json.loads((run / "run.json").read_text()) | {"run_id": None}
    if (run / "tb").exists():
        events = EventAccumulator(str(run / "tb")).Reload()
        for tag in set(REPEATABLE_TAGS) & set(events.Tags()["scalars"]):
            left[f"TensorBoard's {tag}"] = [(each.step, each.value) for each in events.Scalars(tag)]
    return left
