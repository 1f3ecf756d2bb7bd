"""Imports plug-ins, and keeps what they register. `titanlite.extend` is their public surface."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import shlex
import sys
import traceback
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from titanlite.errors import UserError, did_you_mean, refuse_unknown_home

HINT = "If a plug-in defines it, add --plugin FILE."


@dataclass
class Plugin:
    """What a run records of a plug-in that it used."""

    name: str
    """A module's name, or a file's absolute path."""
    sha256: str = ""
    provides: list[str] = field(default_factory=list)


_imported: dict[str, Plugin] = {}
_registered: dict[str, tuple[str, str]] = {}
"""Each part's description, with the path and the checksum of the file that registered it."""


def describe(kind: str, name: str) -> str:
    return f"the {kind} {name!r}"


def note_registration(kind: str, name: str) -> None:
    modules = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(m for m in modules if m.get("__name__", "").partition(".")[0] != "titanlite")
    # A script that starts the job itself cannot be imported as a plug-in.
    is_script = caller.get("__name__") == "__main__"
    _registered[describe(kind, name)] = _source(None if is_script else caller.get("__file__"))


def _source(file: str | None) -> tuple[str, str]:
    if not file or not os.path.isfile(file):
        return "", ""
    return file, hashlib.sha256(Path(file).read_bytes()).hexdigest()


class Registry(dict[str, Any]):
    """What plug-ins have registered of one kind, by lower-case name."""

    def __init__(self, kind: str, *built_in: str) -> None:
        self.kind, self.built_in = kind, built_in

    @property
    def names(self) -> list[str]:
        return [*self.built_in, *self]

    def add(self, name: str, value: Any) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(f"the {self.kind} name {name!r} should be letters, digits and _.")
        if name.lower() in map(str.lower, self.names):
            raise UserError(f"the {self.kind} name {name!r} is taken. Choose another.")
        self[name.lower()] = value
        note_registration(self.kind, name.lower())

    def spelling(self, name: str) -> str:
        """Return `name` as it is registered. The ValueError for an unknown one suits a validator."""
        for known in self.names:
            if known.lower() == name.lower():
                return known
        listed = f" The choices are {', '.join(self.names)}." if self.names else ""
        hints = f"{did_you_mean(name, self.names)}{listed} {HINT.removesuffix('.')}"
        raise ValueError(f"there is no {self.kind} named {name!r}.{hints}")


MIXERS = Registry("mixer", "attention", "gated_delta_net")
FEED_FORWARDS = Registry("feed-forward", "dense", "moe")
NORMS = Registry("norm", "rms", "zero_centered_rms")
ROUTERS = Registry("router", "top_k")
OPTIMIZERS = Registry("optimizer", "AdamW", "Adam", "Muon")
SCHEDULES = Registry("schedule", "warmup_stable_decay")
LOSSES = Registry("loss")
CALLBACKS = Registry("callback")
SOURCES = Registry("source", "python_stdlib", "c4", "c4_test", "c4_validation", "holdout")
SECTIONS = Registry("config section")
SECTION_OF_PART: dict[tuple[str, str], str] = {}
"""For a kind of model part and its name, the config section that holds its settings."""


def import_plugins(names: Iterable[str]) -> None:
    """Import each module or .py file, once. An exception in one keeps its traceback."""
    for name in names:
        key = _key(name)
        if key in _imported:
            continue
        before = len(_registered)
        try:
            module = _import_file(Path(key)) if _is_file(name) else _import_module(name)
        except UserError as error:
            raise UserError(f"the plug-in {name}: {error}") from None
        plugin = _imported[key] = _plugin(key, *_source(getattr(module, "__file__", None)))
        plugin.provides += [p for p in list(_registered)[before:] if p not in plugin.provides]


def records(names: Iterable[str], parts: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Describe these plug-ins, and those that a program imported itself for any of `parts`."""
    used = [_imported[key] for key in dict.fromkeys(map(_key, names)) if key in _imported]
    for part in sorted(parts):
        file, checksum = _registered.get(part, ("", ""))
        if file and not any(part in plugin.provides for plugin in used):
            used.append(_plugin(file, file, checksum))
    return [asdict(plugin) for plugin in used]


def _plugin(name: str, file: str, checksum: str) -> Plugin:
    provides = [part for part, (origin, _) in _registered.items() if file and origin == file]
    return Plugin(name, checksum, provides)


def advice(record_file: Path, needed: Container[str] | None = None) -> str:
    """Name the plug-ins that a run.json or state.json lists and this process lacks, a line each.

    `needed` narrows that to some parts, as `describe` words them.
    """
    try:
        used = [Plugin(**each) for each in json.loads(record_file.read_bytes())["plugins"]]
    except (OSError, ValueError, KeyError, TypeError):
        return ""
    lines = []
    for plugin in used:
        missing = [part for part in plugin.provides if part not in _registered]
        if missing := [part for part in missing if needed is None or part in needed]:
            lines.append(
                f"\n{record_file.parent} has {' and '.join(missing)} from a plug-in. Add --plugin "
                f"{shlex.quote(plugin.name)}"
            )
    return "".join(lines)


def _is_file(name: str) -> bool:
    return name.lower().endswith(".py") or os.sep in name


def _key(name: str) -> str:
    refuse_unknown_home("a plug-in", name)
    return str(Path(name).expanduser().resolve()) if _is_file(name) else name


def _import_module(name: str) -> ModuleType:
    remedy = "Give a module that is installed or in this folder, or the path of a .py file."
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"that is not a module's name. {remedy}")
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The plug-in itself imports that one.
            raise
        raise UserError(f"there is no such module. {remedy}") from None


def _import_file(file: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            return module
    name = file.stem
    if not name.isidentifier() or name in sys.modules or _names_another(name, file):
        name = f"titanlite_plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise UserError(f"{file} is not a .py file. Check the path.")
    _make_importable(file.parent)  # So that it can import the files beside it.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _names_another(name: str, file: Path) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin != str(file)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
