"""`titanlite replay`: take some of a run's steps again, in a scratch folder, with full statistics."""

import logging
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from titanlite.checkpoint import store
from titanlite.config import keys
from titanlite.config.launches import of_training
from titanlite.config.render import to_toml
from titanlite.config.schema import Config
from titanlite.errors import UserError
from titanlite.files import write_atomically
from titanlite.metrics import earlier, records
from titanlite.metrics.reading import Line, Lines, read_launches
from titanlite.models import resolve
from titanlite.parallel.layout import plan_layout
from titanlite.tools.recorded import config_of, recorded_at
from titanlite.tools.torchrun import count_of_nodes, number, ranks_of_job
from titanlite.train.stand_in import stand_in_problem

log = logging.getLogger(__name__)

MET, MISSED = 0, 1
NOT_TRAINING = {
    **dict.fromkeys(("job.time_limit_minutes", "job.sample_prompt", "job.save_config_file")),
    **dict.fromkeys(("metrics.enable_tensorboard", "metrics.enable_wandb"), False),
    "metrics.layer_stats_freq": 1,
    "metrics.log_freq": 1,
}
SAVING_NOTHING = {"checkpoint.enable": True, "checkpoint.load_only": True}
LEFT_OUT = ("validation.", "profiling.", "metrics.", "comm.mode")
OF_THE_START = ("checkpoint.initial_load", "checkpoint.allow_new")
P = "parallelism."


def replay_command(
    folder: Path, steps: range, out: Path | None, rtol: float, flags: Sequence[str]
) -> int:
    if not 0 <= rtol < math.inf:
        raise UserError(f"--rtol {rtol} should be 0 or more.")
    recorded = _lines_of(folder / records.METRICS, steps)
    if absent := next((step for step in steps if step not in recorded), None):
        raise UserError(f"{folder / records.METRICS} has no step {absent}. Name steps that it has.")
    node = number("NODE_RANK", number("SLURM_NODEID", 0, least=0), least=0)
    if out is None and count_of_nodes() > 1:
        raise UserError("on several nodes, give --out a folder that they all see.")
    settings = _settings(folder, steps)
    config = _on_these_ranks(config_of(folder, settings, flags), flags)
    if problem := stand_in_problem(folder, config.model.name):
        raise UserError(problem)
    out = _scratch(out, folder / Path(settings.get("checkpoint.folder", "checkpoint")))
    if not node:
        earlier.set_aside(out, {})  # A launch that fails must not be judged by an earlier replay.
    write_atomically(
        out / records.REPLAY,
        to_toml(keys.updated(config, SAVING_NOTHING | {"job.dump_folder": str(out)})),
    )
    environment = {name: value for name, value in os.environ.items() if name != "CONFIG_FILE"}
    launcher = [sys.executable, "-m", "titanlite.tools.torchrun", str(out / records.REPLAY)]
    status = subprocess.run(launcher, env=environment).returncode
    if node:
        return status
    replayed = _lines_of(out / records.METRICS, steps)
    if len(replayed) < len(steps):
        log.warning("The replay ended before step %d, so it is not compared.", steps[-1])
        return status or MISSED
    return _compare(folder, out, recorded, replayed, rtol)


def _lines_of(file: Path, steps: range) -> dict[int, Line]:
    found = {}
    with Lines(file) as lines:
        for line in lines.from_step(steps.start):
            if line["step"] not in steps:
                break
            found[line["step"]] = line
    return found


def _settings(folder: Path, steps: range) -> dict[str, Any]:
    """Return the config of the launch that took the first step, set to start near it."""
    settings = recorded_at(folder, steps.start).settings
    if steps[-1] > (last := settings.get("training.steps", steps[-1])):
        raise UserError(
            f"the run was made longer after step {last}, which changes its job. Replay the steps up "
            "to that one, and those after it, apart."
        )
    settings.setdefault("training.skip_rows", [])
    checkpoints = folder / Path(settings.get("checkpoint.folder", "checkpoint")).expanduser()
    start = _nearest_checkpoint(checkpoints, steps.start)
    _warn_of_other_launches(folder, settings, range(start + 1, steps.stop))
    settings = {
        key: value
        for key, value in settings.items()
        if not key.startswith((*LEFT_OUT, "checkpoint.")) or key.startswith(OF_THE_START)
    }
    if start:
        settings["checkpoint.folder"] = str(checkpoints.resolve())
        settings["checkpoint.load_step"] = start
    else:
        log.warning(
            "No checkpoint is left from before step %d, so the run starts over.", steps.start
        )
    return settings | NOT_TRAINING | {"job.stop_step": steps[-1]}


def _nearest_checkpoint(checkpoints: Path, step: int) -> int:
    """Return 0 if there is none."""
    for saved in reversed(store.saved_steps(checkpoints)):
        path = checkpoints / f"step-{saved}"
        try:
            if saved < step and not store.read_state(path)["model_only"]:
                return saved
        except UserError as error:
            log.warning("%s is passed over: %s", path, error)
    return 0


def _warn_of_other_launches(folder: Path, settings: dict[str, Any], steps: range) -> None:
    starts = [each["step"] for each in read_launches(folder) if each["step"] in steps]
    for step in dict.fromkeys([steps.start, *starts]):
        if changes := keys.changes(
            of_training(recorded_at(folder, step).settings), of_training(settings)
        ):
            log.warning(
                "From step %d the run had other settings than the replay: %s.", step, changes
            )


def _on_these_ranks(config: Config, flags: Sequence[str]) -> Config:
    """Keep as much of the run's layout as fits, unless the flags give one."""
    ranks = ranks_of_job()
    if any(flag.startswith(f"--{P}") for flag in flags):
        return config
    _, model = resolve(config, allow_unbuilt=True)
    for changes in _smaller_layouts(config, ranks):
        try:
            plan_layout(fitted := keys.updated(config, changes), model, ranks)
        except UserError:
            continue
        return fitted
    return config  # The launch says what is wrong.


def _smaller_layouts(config: Config, ranks: int) -> Iterator[dict[str, Any]]:
    """The degrees that change the arithmetic itself go last."""
    changes: dict[str, Any] = {}
    yield changes
    changes |= {f"{P}data_parallel_replicate_degree": 1, f"{P}data_parallel_shard_degree": -1}
    yield changes
    parallelism = config.parallelism
    if parallelism.pipeline_parallel_degree > 1:
        changes[f"{P}pipeline_parallel_degree"] = 1
        changes[f"{P}pipeline_parallel_layers_per_stage"] = None
        changes["training.local_batch_size"] = parallelism.pipeline_parallel_microbatch_size
    changes[f"{P}expert_parallel_degree"] = math.gcd(parallelism.expert_parallel_degree, ranks)
    yield changes
    yield changes | {f"{P}tensor_parallel_degree": 1, f"{P}context_parallel_degree": 1}


def _scratch(out: Path | None, checkpoints: Path) -> Path:
    if out is None:
        return Path(tempfile.mkdtemp(prefix="titanlite-replay-"))
    if out.resolve().is_relative_to(checkpoints.resolve()):
        raise UserError(f"{out} is among the run's checkpoints. Give --out another folder.")
    if (
        out.exists()
        and not (out / records.REPLAY).exists()
        and (not out.is_dir() or any(out.glob("[!.]*")))
    ):
        raise UserError(f"{out} holds other files. Give --out a new or empty folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}. Change --out.") from None
    return out


def _gap(a: float | None, b: float | None) -> float:
    """A loss that is not finite is recorded as null, and two of those agree."""
    if a is None or b is None:
        return 0.0 if a is b else math.inf
    return abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0


def _compare(
    folder: Path, out: Path, recorded: dict[int, Line], replayed: dict[int, Line], rtol: float
) -> int:
    gaps = {step: _gap(line["loss"], replayed[step]["loss"]) for step, line in recorded.items()}
    layers = _lines_of(out / records.LAYERS, range(min(gaps), max(gaps) + 1))
    print(f"\n{'step':>8}{'recorded':>12}{'replayed':>12}{'gap':>10}{'worst row':>12}")
    for step, gap in gaps.items():
        losses = [each[step]["loss"] for each in (recorded, replayed)]
        of_rows = layers.get(step, {}).get("row_losses") or [None]
        a, b, worst = (math.nan if x is None else x for x in (*losses, _highest(of_rows)))
        print(f"{step:8}{a:12.6f}{b:12.6f}{gap:10.1e}{worst:12.4f}")
    print(f"\nEach layer's statistics and each row's loss are in {out / records.LAYERS}.")
    print(f"`titanlite rows {out} --step N` shows those losses beside the text.")
    if missed := next((step for step, gap in gaps.items() if gap > rtol), None):
        print(
            f"The replay does not meet the losses of {folder} within {rtol:g}, from step {missed}."
        )
        return MISSED
    how = f"within {max(gaps.values()):.1e}" if any(gaps.values()) else "bit for bit"
    print(f"The replay meets the losses of {folder} {how}.")
    return MET


def _highest(losses: list[float | None]) -> float | None:
    return None if None in losses else max(loss or 0.0 for loss in losses)
