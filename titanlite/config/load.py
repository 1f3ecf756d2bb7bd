"""Loads a TOML file and flags as a checked `Config`, and reports every mistake in one message."""

import codecs
import itertools
import json
import logging
import os
import re
import tomllib
import typing
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from titanlite import plugins
from titanlite.config import keys, rules
from titanlite.config.flags import normalise, parse_flags
from titanlite.config.schema import Config, JobConfig, config_class, names_a_model
from titanlite.config.torchtitan import HINTS, LACKING, RENAMED, SWITCHES
from titanlite.errors import UserError, did_you_mean, refuse_address

log = logging.getLogger(__name__)

DEFAULT_JOB = Path(__file__).with_name("default.toml")
PRESETS_OF_ALL = ("tiny", "debugmodel")
"""In the default job these stay its own family's, even beside a folder of that name."""
FLAGS = "command line"
MODEL_ARGS = "model.args."
PLUGIN_FLAG = "plugin"
SCALAR_TYPES = ("int_type", "float_type", "bool_type")

FILES_READ: set[Path] = set()
"""The configs that this process has loaded. A run never writes over one."""


class Setting(NamedTuple):
    value: Any
    origin: str
    spelling: str


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Config:
    """Read a TOML file and apply flags such as `--training.steps=10` to it.

    With no file, the flags apply to the default job. The job's plug-ins are imported first.
    """
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list of flags, as in [{overrides!r}].")
    # A plug-in's keys are known only once it is imported, so everything is read twice.
    plugins.import_plugins(_plugin_names(_read_settings(path, overrides, [], strict=False)))
    problems: list[str] = []
    settings = _read_settings(path, overrides, problems, strict=True)
    _add_switched_converters(settings)
    problems += _foreign_problems(settings)
    ours = {key: s for key, s in settings.items() if _is_ours(key) and s.value is not None}
    try:
        config = config_class().model_validate(keys.nest({key: s.value for key, s in ours.items()}))
    except pydantic.ValidationError as error:
        for mistake in error.errors():
            setting = ours[_key_of(mistake["loc"], ours)]
            problems.append(f"{_quote(setting)}: {_entry_of(mistake)}{explain(mistake)}")
            if mistake["type"] in SCALAR_TYPES and _is_quoted_scalar(setting):
                problems[-1] += " Remove the quotes."
    else:
        problems += rules.conflicts(config)
    if problems:
        folder = settings.get("job.dump_folder", Setting(JobConfig().dump_folder, "", "")).value
        advice = plugins.advice(Path(os.path.expanduser(str(folder).replace("\0", "")), "run.json"))
        raise UserError("\n".join(dict.fromkeys(problems)) + advice)

    unused = [
        setting.spelling
        for key, setting in settings.items()
        if key in HINTS and setting.value not in (None, HINTS[key])
    ]
    if unused:
        log.warning("These torchtitan keys have no effect here: %s.", ", ".join(unused))
    return config


def _read_settings(
    path: str | os.PathLike[str] | None, overrides: Sequence[str], problems: list[str], strict: bool
) -> dict[str, Setting]:
    """Merge the file and the flags. Unless `strict`, stray words may be an unknown key's values."""
    bare, pairs = parse_flags(overrides, _kind_of)
    bare = ([os.fspath(path)] if path else []) + bare
    if not strict:
        tomls = [word for word in bare if word.lower().endswith(".toml")]
        bare = tomls or [word for word in bare if os.path.isfile(word)][:1]
    file = _config_file(bare, pairs)
    written = [(normalise(key), value) for key, value in keys.flatten(_read_toml(file)).items()]
    flagged = [(key, text) for key, text in pairs if key != PLUGIN_FLAG]
    settings, of_flags = (
        _settings(written, str(file), problems),
        _settings(flagged, FLAGS, problems),
    )
    for pair in rules.IN_TOKENS.items():  # A flag replaces the file's length, in either unit.
        if any(key in of_flags and of_flags[key].value is not None for key in pair):
            settings = {key: setting for key, setting in settings.items() if key not in pair}
    flavor = of_flags.get("model.flavor")
    if (
        file == DEFAULT_JOB
        and flavor
        and flavor.value not in PRESETS_OF_ALL
        and names_a_model(flavor.value)
    ):
        del settings["model.name"]  # The user did not choose that family.
    settings |= of_flags
    if added := [text for key, text in pairs if key == PLUGIN_FLAG and text]:
        listed = settings.get("job.plugins", Setting(None, FLAGS, "job.plugins"))
        if listed.value is None or isinstance(listed.value, list):
            known = listed.value or []
            added = [name for name in dict.fromkeys(added) if name not in known]
            settings["job.plugins"] = listed._replace(value=known + added)
    return settings


def _plugin_names(settings: dict[str, Setting]) -> list[str]:
    """Return the names in job.plugins. The schema refuses a value of the wrong type later."""
    names = settings["job.plugins"].value if "job.plugins" in settings else []
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def explain(mistake: Any) -> str:
    """Word one of pydantic's findings as advice."""
    text = mistake["msg"].replace("Input should", "it should").replace("a valid ", "a ")
    return text.replace("a integer", "a whole number").removeprefix("Value error, ") + "."


def read_text(file: Path) -> str:
    """Read a small text file as any editor may have saved it."""
    try:
        data = file.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(file))
    except RecursionError:
        raise UserError(f"{file}: its brackets are nested too deeply. Check the file.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except ValueError:
        raise UserError(f"{file}: a number has thousands of digits. Check the file.") from None
    if not isinstance(value, dict):
        raise UserError(f"{file} should hold a JSON object.")
    return value


def _config_file(bare: list[str], pairs: Sequence[tuple[str, str | None]]) -> Path:
    for position, word in enumerate(bare):
        if position or ("=" in word and not os.path.exists(word)):
            raise UserError(
                f"unexpected argument {word!r}. Overrides look like --section.key=value."
            )
    flagged = dict(pairs).get("job.config_file")
    if bare and flagged and Path(bare[0]) != Path(flagged):
        raise UserError(
            f"two configs are given: {bare[0]}, and {flagged} by CONFIG_FILE or "
            "--job.config_file. Give one."
        )
    refuse_address("the config", bare[0] if bare else flagged or "")
    return Path(bare[0] if bare else flagged or DEFAULT_JOB)


def _read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    FILES_READ.add(file.resolve())
    try:
        table = tomllib.loads(text)
        repr(keys.flatten(table))  # What is too deep or too long for this would fail later.
        return table
    except RecursionError:
        raise UserError(f"{file}: its brackets are nested too deeply. Check the file.") from None
    except tomllib.TOMLDecodeError as error:
        remedy = "Text needs quotes, and true and false are lower case."
        if place := re.search(r"line (\d+), column (\d+)", str(error)):
            line, column = int(place[1]) - 1, int(place[2]) - 1
            found = text.split("\n")[line][column : column + 1]
            if not found.isascii():  # A quote or dash from a web page looks like the plain one.
                remedy = f"Retype the {unicodedata.name(found, 'character').lower()} there."
        raise UserError(f"{file}: not valid TOML: {error}. {remedy}") from None
    except ValueError:
        raise UserError(f"{file}: a number has thousands of digits. Check the file.") from None


def _is_ours(key: str) -> bool:
    return key in keys.fields() or (key.startswith(MODEL_ARGS) and key.count(".") == 2)


def _annotation(key: str) -> Any:
    if key in SWITCHES:
        return bool
    key = RENAMED.get(key, key)
    if key in keys.fields():
        return keys.fields()[key].annotation
    if key in HINTS or key in LACKING:
        default = (HINTS | LACKING)[key]
        return list[str] if isinstance(default, list) else type(default)
    return str if key in ("job.config_file", PLUGIN_FLAG) else None


def _kind_of(key: str) -> type | None:
    kind = keys.base_type(_annotation(key))
    return typing.get_origin(kind) or kind


def _settings(
    pairs: Sequence[tuple[str, Any]], origin: str, problems: list[str]
) -> dict[str, Setting]:
    """Give each value its key's present name and type."""
    settings: dict[str, Setting] = {}
    for spelling, value in pairs:
        key = RENAMED.get(spelling, spelling)
        value = keys.coerce(value, _annotation(spelling), from_flag=origin == FLAGS)
        if key == "activation_checkpoint.selective_ac_option" and value is not None:
            value = str(value).lower()
        if key == "model.args" and value is not None:
            problems.append(
                f"{_quote(Setting(value, origin, key))}: it is a table. Set one of its keys, as in "
                "model.args.n_layers = 2."
            )
            continue
        if key in SWITCHES:
            if not isinstance(value, bool | None):
                quoted = _quote(Setting(value, origin, key))
                problems.append(f"{quoted}: it should be true or false.")
                continue
            key, on, off = SWITCHES[key]
            if value is not None:
                value = on if value else off
            if key == "model.converters":
                key = spelling  # It joins that list once the file and the flags are merged.
        if origin != FLAGS and key in settings and settings[key].value != value:
            problems.append(
                f"{origin}: {settings[key].spelling} and {spelling} are one setting, with two "
                "values. Remove one."
            )
        settings[key] = Setting(value, origin, spelling)
    settings.pop("job.config_file", None)
    return settings


def _add_switched_converters(settings: dict[str, Setting]) -> None:
    for switch in [settings.pop(key) for key in SWITCHES if key in settings]:
        listed = settings.get("model.converters", Setting([], switch.origin, "model.converters"))
        names = [] if listed.value is None else listed.value
        if switch.value and isinstance(names, list):
            added = [name for name in switch.value if name not in names]
            settings["model.converters"] = listed._replace(value=names + added)


def _foreign_problems(settings: dict[str, Setting]) -> Iterator[str]:
    for key, setting in settings.items():
        if key in LACKING:
            if setting.value not in (LACKING[key], None):
                remedy = "Remove it" if LACKING[key] is None else f"Set it to {_show(LACKING[key])}"
                yield f"{_quote(setting)}: titanlite does not have this feature. {remedy}."
        elif key not in HINTS and not _is_ours(key):
            known = [*keys.fields(), *HINTS, *LACKING]
            last = key.rpartition(".")[2]
            moved = [k for k in known if k.rpartition(".")[2] == last]
            moved = moved or [k for k in keys.fields() if f".{last}_" in k]
            hint = f" Did you mean {moved[0]}?" if len(moved) == 1 else did_you_mean(key, known)
            hint = hint or " docs/config.md lists the keys."
            sections = {k.partition(".")[0] for k in known}
            section = key.partition(".")[0]
            if "." in key and section not in sections and not did_you_mean(section, sections):
                hint += f" {plugins.HINT}"
            yield f"{setting.origin}: unknown key {key}.{hint}"


def _key_of(location: Sequence[Any], settings: dict[str, Setting]) -> str:
    """Return the key that an error's location starts with. The rest points inside its value."""
    prefixes = (".".join(map(str, location[:n])) for n in range(len(location), 0, -1))
    return next(prefix for prefix in prefixes if prefix in settings)


def _entry_of(mistake: Any) -> str:
    """Say where in a list of tables the mistake is, if it is in one."""
    for number, field in itertools.pairwise(mistake["loc"]):
        if isinstance(number, int):
            return f"in entry {number + 1}, {field}: "
    return ""


def _is_quoted_scalar(setting: Setting) -> bool:
    value = setting.value
    return isinstance(value, str) and isinstance(keys.parse_literal(value), int | float)


def _show(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _quote(setting: Setting) -> str:
    return f"{setting.origin}: {setting.spelling} = {_show(setting.value)}"
