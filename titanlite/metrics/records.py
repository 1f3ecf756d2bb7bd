"""The run folder: who may write to it, and the files that say what ran."""

import contextlib
import importlib.metadata
import itertools
import json
import logging
import math
import os
import platform
import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from titanlite import __version__
from titanlite.config import keys
from titanlite.config.render import to_toml
from titanlite.config.schema import Config
from titanlite.errors import RunFailure, UserError
from titanlite.files import flush, write_atomically
from titanlite.parallel.mesh import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"
GRADIENTS = "gradients.jsonl"
PLACES = (
    "metrics.save_tb_folder",
    "job.save_config_file",
    "profiling.save_traces_folder",
    "profiling.save_memory_snapshot_folder",
)


def run_folder(config: Config) -> Path:
    return Path(config.job.dump_folder).expanduser()


@contextlib.contextmanager
def claimed(folder: Path, world: World, key: str = "job.dump_folder") -> Iterator[None]:
    """Hold the folder against other jobs. The lock dies with its process, so it is never stale."""
    lock = filelock.FileLock(folder / ".lock", timeout=3)

    is_new = world.rank == 0 and not os.path.exists(folder)

    def claim() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"another job is running in {folder}. Stop it, or change {key}."
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}. Change {key}.") from None

    world.on_first(claim)
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):  # A job that is refused leaves no folder behind.
            if is_new and set(os.listdir(folder)) <= {".lock"}:
                shutil.rmtree(folder)


def set_aside(folder: Path, config: Mapping[str, Any]) -> None:
    """Move an earlier run's records, in the places that `config` names, to a folder under earlier/."""
    if not (folder / "run.json").exists() and not (folder / METRICS).exists():
        # No run has been here, so a config.toml is the user's own. It is kept all the same.
        names = {"config.toml"}
    else:
        names = {"config.toml", "run.json", METRICS, GRADIENTS, "tb", "wandb"}
        settings = keys.flatten(config)
        names |= {settings[key] for key in PLACES if settings.get(key)}
    paths = [folder / name for name in sorted(names)]
    inside = [path for path in paths if folder.resolve() in path.resolve().parents]
    if found := [path for path in inside if path.exists()]:
        free = (folder / "earlier" / f"run-{n}" for n in itertools.count(1))
        target = next(path for path in free if not path.exists())
        target.mkdir(parents=True)
        for path in sorted(set(found)):
            if path.exists():  # It may have moved with its parent.
                path.rename(target / path.name)
        log.info("The records of the earlier run in %s are now in %s.", folder, target)


def rewind(folder: Path, step: int) -> None:
    """Drop the records of the steps after `step`, which are about to be taken again."""
    if _is_load_only(folder):
        _restore_records(folder)
    for file in (folder / METRICS, folder / GRADIENTS):
        if file.exists():
            with file.open("r+b") as stream:
                kept = 0
                for line in stream:
                    number = re.search(rb'"step": *(\d+)', line)
                    if not line.endswith(b"\n") or (number and int(number[1]) > step):
                        break
                    kept += len(line)
                stream.truncate(kept)


def _read_config(records: Path) -> dict[str, Any]:
    """Read a run's config as plain TOML, because loading it would import its plug-ins."""
    return tomllib.loads((records / "config.toml").read_text("utf-8"))


def _is_load_only(records: Path) -> bool:
    try:
        return bool(_read_config(records)["checkpoint"]["load_only"])
    except (OSError, ValueError, KeyError):
        return False


def _restore_records(folder: Path) -> None:
    """Swap a load-only run's records for those it set aside, which the checkpoints belong to."""
    earlier = sorted(folder.glob("earlier/run-*"), key=lambda run: (len(run.name), run.name))
    if saving := [run for run in earlier if not _is_load_only(run)]:
        set_aside(folder, _read_config(folder))
        for path in saving[-1].iterdir():
            if not (folder / path.name).exists():
                path.rename(folder / path.name)


def flush_steps(folder: Path) -> None:
    for name in (METRICS, GRADIENTS):
        with contextlib.suppress(OSError):  # If the disk is full, the save will say so.
            flush(folder / name)


def versions() -> dict[str, str]:
    found = {"titanlite": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy", "tiktoken", "tokenizers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_start(folder: Path, config: Config, facts: dict[str, Any]) -> None:
    run = {"format_version": FORMAT_VERSION, "versions": versions(), **facts}
    with _writing(folder):
        write_atomically(folder / "config.toml", to_toml(config))
        write_atomically(folder / "run.json", json.dumps(run, indent=2) + "\n")
        if config.job.save_config_file:
            file = folder / config.job.save_config_file
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(config.model_dump_json(indent=2), encoding="utf-8")


def note_eager_blocks(config: Config) -> None:
    """Record that a block failed to compile, and unset compile.enable so the config can rerun."""
    folder = run_folder(config)
    with _writing(folder):
        facts = json.loads((folder / "run.json").read_text("utf-8"))
    facts["kernels"]["experts_compiler"] = ""
    unset = keys.updated(config, {"compile.enable": None})
    write_start(folder, unset, facts | {"blocks_failed_to_compile": True})


def append(file: Path, record: dict[str, Any]) -> None:
    with _writing(file), file.open("a") as stream:
        stream.write(json.dumps(_null_if_not_finite(record)) + "\n")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailure(
            f"cannot write {path}: {error.strerror}. Free some space and run again."
        ) from None


def _null_if_not_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks. Strict readers refuse Python's spelling of them."""
    if isinstance(value, dict):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_null_if_not_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
