"""A run folder's earlier/, which takes the records that are in a launch's way. None is deleted."""

import contextlib
import itertools
import logging
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from titanlite.config import keys
from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.files import flush
from titanlite.metrics import records
from titanlite.metrics.records import CONFIG, RESOLVED_CONFIG, RUN, STEP_FILES

log = logging.getLogger(__name__)

PLACES = (
    "metrics.save_tb_folder",
    "job.save_config_file",
    "profiling.save_traces_folder",
    "profiling.save_memory_snapshot_folder",
)


def set_aside(folder: Path, config: Mapping[str, Any]) -> None:
    """Move an earlier run's records, in the places that `config` names, to a folder of their own."""
    if not any((folder / name).exists() for name in (RUN, records.METRICS)):
        return
    names = {CONFIG, RESOLVED_CONFIG, RUN, *STEP_FILES, "tb", "wandb"}
    settings = keys.flatten(config)
    names |= {settings[key] for key in PLACES if settings.get(key)}
    paths = {folder / name for name in names}
    inside = [path for path in sorted(paths) if folder.resolve() in path.resolve().parents]
    is_users = records.has_users_config(folder)
    with _moving(folder):
        target = _new_folder(folder, "run")
        for path in inside:
            if path == folder / CONFIG and is_users:
                shutil.copy(path, target)
            elif path.exists():  # It may have moved with its parent.
                path.rename(target / path.name)
    log.info("The records of the earlier run in %s are now in %s.", folder, target)


def rewind(folder: Path, step: int) -> None:
    """Move away the records of the steps after `step`, which are about to be taken again."""
    target = None
    for name in STEP_FILES:
        if not (folder / name).is_file():
            continue
        with _moving(folder), (folder / name).open("r+b") as stream:
            kept = 0
            for line in stream:
                if not line.endswith(b"\n") or records.step_of(line) > step:
                    break
                kept += len(line)
            if kept == (folder / name).stat().st_size:
                continue
            target = target or _new_folder(folder, f"after-step-{step}")
            stream.seek(kept)
            with (target / name).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            flush(target / name)
            stream.truncate(kept)
    if target:
        log.info("The records of the steps after %d are now in %s.", step, target)


def bring_back(folder: Path) -> None:
    """Swap a load-only run's records for those it set aside, which the checkpoints belong to."""
    if _is_load_only(folder) and (saving := records_of_checkpoints(folder)) != folder:
        set_aside(folder, _read_config(folder))
        with _moving(folder):
            if (folder / CONFIG).exists() and records.config_file(saving).exists():
                records.config_file(saving).rename(folder / RESOLVED_CONFIG)
            for path in saving.iterdir():
                if not (folder / path.name).exists():
                    path.rename(folder / path.name)
        log.info("The run's own records are back in %s.", folder)


def records_of_checkpoints(folder: Path) -> Path:
    """Return the folder with the records of the last launch that could save."""
    if not _is_load_only(folder):
        return folder
    runs = sorted(folder.glob(f"earlier/run-*/{RUN}"), key=lambda run: (len(str(run)), run))
    return next((run.parent for run in reversed(runs) if not _is_load_only(run.parent)), folder)


def _new_folder(folder: Path, name: str) -> Path:
    free = (folder / "earlier" / f"{name}-{n}" for n in itertools.count(1))
    target = next(path for path in free if not path.exists())
    target.mkdir(parents=True)
    return target


@contextlib.contextmanager
def _moving(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot move records to {folder / 'earlier'}: {error.strerror}. Once that is fixed, "
            "the same command goes on."
        ) from None


def _read_config(folder: Path) -> dict[str, Any]:
    """Read a run's config as plain TOML, because loading it would import its plug-ins."""
    return tomllib.loads(records.config_file(folder).read_text("utf-8"))


def _is_load_only(folder: Path) -> bool:
    with contextlib.suppress(UserError, KeyError):
        return bool(read_json(folder / RUN)["load_only"])
    try:  # The first release said it only in the config.
        return bool(_read_config(folder)["checkpoint"]["load_only"])
    except (OSError, ValueError, KeyError):
        return False
