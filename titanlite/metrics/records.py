"""The run folder: who may write to it, and the files that say what ran."""

import contextlib
import errno
import hashlib
import importlib.metadata
import itertools
import json
import logging
import math
import os
import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from titanlite import __version__, locks
from titanlite.config import keys
from titanlite.config.load import FILES_READ, read_json
from titanlite.config.render import to_toml
from titanlite.config.schema import Config
from titanlite.errors import RunFailure, UserError
from titanlite.files import flush, sha256, write_together
from titanlite.metrics.appended import AppendedFile
from titanlite.metrics.event_files import EventFiles
from titanlite.parallel.mesh import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"
GRADIENTS = "gradients.jsonl"
LAYERS = "layers.jsonl"
LAUNCHES = "launches.jsonl"
STEP_FILES = (METRICS, GRADIENTS, LAYERS, LAUNCHES)
UNWRITTEN_EVENTS = "unwritten/events.json"
RUN = "run.json"
REPLAY = "replay.toml"
"""The job of a folder that `titanlite replay` made."""
CONFIG = "config.toml"
RESOLVED_CONFIG = "config.resolved.toml"
"""It stands for `CONFIG` where that file is the user's."""


def run_folder(config: Config) -> Path:
    return Path(config.job.dump_folder).expanduser()


@contextlib.contextmanager
def claimed(folder: Path, world: World, key: str = "job.dump_folder") -> Iterator[None]:
    """Hold the folder against other jobs. Where there is `flock`, the lock dies with its process."""
    is_new = world.rank == 0 and not os.path.exists(folder)
    held = contextlib.ExitStack()

    def claim() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = locks.lock_at(folder / ".lock")
            held.enter_context(lock)
        except filelock.Timeout:
            raise UserError(
                f"another job is running in {folder}. Stop it, or change {key}."
                + locks.if_stale(lock)
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}. Change {key}.") from None

    world.on_first(claim)
    try:
        yield
    finally:
        held.close()
        with contextlib.suppress(OSError):  # A job that is refused leaves no folder behind.
            if is_new and set(os.listdir(folder)) <= {".lock"}:
                shutil.rmtree(folder)


def config_file(folder: Path) -> Path:
    """Return the file with the config that the folder's run used."""
    return folder / (RESOLVED_CONFIG if (folder / RESOLVED_CONFIG).exists() else CONFIG)


def has_users_config(folder: Path) -> bool:
    """Whether config.toml is one that the user wrote, edited, or launched this job from."""
    file = folder / CONFIG
    if not file.exists():
        return False
    if file.resolve() in FILES_READ or (folder / RESOLVED_CONFIG).exists():
        return True
    return not _is_as_written(file)


def _is_as_written(file: Path) -> bool:
    """The first release recorded no checksum, so its config may have been edited."""
    with contextlib.suppress(UserError):
        return read_json(file.with_name(RUN)).get("config_sha256") == sha256(file)
    return False


def step_of(line: bytes) -> int:
    number = re.search(rb'"step": *(\d+)', line)
    return int(number[1]) if number else 0


class StepRecords:
    """The files that grow with each step. Only rank 0 writes those that have lines."""

    def __init__(self, config: Config, rank: int) -> None:
        folder = run_folder(config)
        self.files = {name: AppendedFile(folder / name) for name in STEP_FILES}
        events = folder / config.metrics.save_tb_folder
        is_apart = config.metrics.save_for_all_ranks
        self.events = EventFiles(events / f"rank_{rank}" if is_apart else events)

    def append(self, name: str, record: dict[str, Any]) -> None:
        self.files[name].append(f"{json.dumps(null_if_not_finite(record))}\n".encode())

    def unwritten(self) -> dict[str, str]:
        """Return what still waits, by the names under which a checkpoint holds it."""
        for file in self.files.values():
            file.write_what_waits()
        waiting = {name: file.unwritten for name, file in self.files.items() if file.unwritten}
        texts = {f"unwritten/{name}": lines.decode() for name, lines in waiting.items()}
        if events := self.events.unwritten():
            texts[UNWRITTEN_EVENTS] = json.dumps(events)
        return texts

    def catch_up(self, checkpoint: Path) -> None:
        """Add what a checkpoint holds and the files still lack."""
        if (checkpoint / UNWRITTEN_EVENTS).exists():
            self.events.catch_up(read_json(checkpoint / UNWRITTEN_EVENTS))
        for name, file in self.files.items():
            if (held := checkpoint / "unwritten" / name).exists():
                last = 0
                if file.path.is_file():
                    with file.path.open("rb") as stream:
                        last = max(map(step_of, stream), default=0)
                lines = held.read_bytes().splitlines(keepends=True)
                file.append(b"".join(line for line in lines if step_of(line) > last))


def flush_steps(folder: Path) -> None:
    for name in STEP_FILES:
        with contextlib.suppress(OSError):  # If the disk is full, the save will say so.
            flush(folder / name)


def versions() -> dict[str, str]:
    found = {"titanlite": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy", "tiktoken", "tokenizers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_start(folder: Path, config: Config, facts: dict[str, Any]) -> None:
    text = to_toml(config)
    name = RESOLVED_CONFIG if has_users_config(folder) else CONFIG
    if name == RESOLVED_CONFIG:
        log.info("%s is left as it is, and the resolved config is in %s.", folder / CONFIG, name)
    run = {"format_version": FORMAT_VERSION, "versions": versions(), **facts}
    run["config_sha256"] = hashlib.sha256(text.encode()).hexdigest()
    run["load_only"] = config.checkpoint.load_only
    try:
        if (folder / name).exists() and not _is_as_written(folder / name):
            free = (folder / f"config.edited-{n}.toml" for n in itertools.count(1))
            kept = (folder / name).rename(next(file for file in free if not file.exists()))
            log.warning("%s was edited, and is now %s.", folder / name, kept.name)
        # Without its checksum in run.json, the config would be taken for the user's.
        texts = {folder / name: text, folder / RUN: json.dumps(run, indent=2) + "\n"}
        if config.job.save_config_file:
            file = folder / config.job.save_config_file
            file.parent.mkdir(parents=True, exist_ok=True)
            texts[file] = config.model_dump_json(indent=2)
        write_together(texts)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        place, remedy = (folder, "Free some space") if is_full else (error.filename, "Fix that")
        raise RunFailure(
            f"cannot write {place or folder}: {error.strerror}. {remedy} and run again."
        ) from None


def note_eager_blocks(config: Config) -> None:
    """Record that a block failed to compile, and unset compile.enable so the config can rerun."""
    folder, unset = run_folder(config), keys.updated(config, {"compile.enable": None})
    try:
        facts = read_json(folder / RUN)
        facts["kernels"]["experts_compiler"] = ""
        write_start(folder, unset, facts | {"blocks_failed_to_compile": True})
    except UserError as error:
        log.warning("The run's records still say that it is compiled: %s", error)


def null_if_not_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks. Strict readers refuse Python's spelling of them."""
    if isinstance(value, dict):
        return {key: null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [null_if_not_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
