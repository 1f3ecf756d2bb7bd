"""A run's config as it was at one of its steps, for the commands that look back at it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from titanlite import plugins
from titanlite.config import keys
from titanlite.config.load import load_config
from titanlite.config.schema import Config
from titanlite.data.formats import BY_NAME
from titanlite.data.inputs import expand
from titanlite.errors import UserError
from titanlite.metrics import records
from titanlite.metrics.reading import Line, read_facts, read_launches, read_settings

PATHS = (
    *("training.dataset_path", "training.data_cache", "model.hf_assets_path", "model.flavor"),
    "checkpoint.initial_load_path",
)


class Recorded(NamedTuple):
    settings: dict[str, Any]
    """Under dotted keys, with paths that hold from here."""
    launch: Line | None
    """The line of launches.jsonl. The first release wrote none."""


def recorded_at(folder: Path, step: int) -> Recorded:
    read_facts(folder)
    launches, settings = read_launches(folder), read_settings(folder)
    if not (launches or settings):
        raise UserError(f"{folder} has no {records.CONFIG}. Give a run's job.dump_folder.")
    launch = next((each for each in reversed(launches) if each["step"] <= step), None)
    if launch is None:
        settings["training.input_format"] = BY_NAME
    else:
        settings = keys.flatten(launch["config"])
    if directory := (launch or next(iter(launches), {})).get("directory"):
        settings |= {key: _found(settings[key], directory) for key in PATHS if key in settings}
        for source in settings.get("training.sources", []):
            if "dataset_path" in source:
                source.setdefault("name", source["dataset_path"])
                source["dataset_path"] = _found(source["dataset_path"], directory)
    settings.pop("job.plugins", None)  # Code is imported only if --plugin names it.
    return Recorded(settings, launch)


def write_settings(settings: Mapping[str, Any], file: Path) -> None:
    given = {key: value for key, value in settings.items() if value is not None}
    file.write_text(tomli_w.dumps(keys.nest(given)), "utf-8")


def config_of(folder: Path, settings: Mapping[str, Any], flags: Sequence[str]) -> Config:
    """Apply the user's `flags` to some settings of the run in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        write_settings(settings, file := Path(scratch, records.CONFIG))
        try:
            return load_config(file, flags)
        except UserError as error:
            problem = str(error).replace(str(file), f"the config of {folder}")
            raise UserError(problem + plugins.advice(folder / records.RUN)) from None


def _found(path: str, directory: str) -> str:
    """A relative path is first looked for from where the run was launched."""
    if directory == os.getcwd():
        return path
    there = os.path.join(directory, os.path.expanduser(path))
    try:
        expand(there)
    except UserError:
        return path
    return there
