"""The schema as flat dotted keys, and the conversion of typed or written values to its types."""

import contextlib
import functools
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from titanlite.config.schema import Config, config_class

BOOLEANS = {"true": True, "false": False}


def _walk(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def fields() -> Mapping[str, FieldInfo]:
    """Return every dotted key, those of plug-ins' sections included."""
    return _fields_of(config_class())


@functools.cache
def _fields_of(config: type[Config]) -> Mapping[str, FieldInfo]:
    return dict(_walk(config, ""))


def defaults() -> dict[str, Any]:
    return flatten(config_class()().model_dump())


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in table.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        table = root
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return root


def updated(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with some dotted keys changed."""
    return type(config).model_validate(nest(flatten(config.model_dump()) | dict(changes)))


def base_type(annotation: Any) -> Any:
    """Strip `| None` and constraints."""
    while typing.get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return annotation


def parse_literal(text: str) -> Any:
    """Read a flag's text as the number, boolean or list that it spells, if it spells one."""
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    for parse in (int, float, lambda text: tomllib.loads(f"v = {text}")["v"]):
        with contextlib.suppress(ValueError, RecursionError):
            return parse(text)
    return text


def coerce(value: Any, annotation: Any, from_flag: bool) -> Any:
    """Convert the spellings that can mean only one thing. The schema rejects the rest."""
    kind = base_type(annotation)
    origin = typing.get_origin(kind)
    if origin is Literal and isinstance(value, str):
        return {c.lower(): c for c in typing.get_args(kind)}.get(value.lower(), value)
    if origin in (list, tuple):
        items, is_text = value, False
        if isinstance(value, str) and value.startswith("["):
            items = parse_literal(value)
        elif isinstance(value, str):
            items, is_text = [item.strip() for item in value.split(",") if item.strip()], True
        if not isinstance(items, list):
            return items
        return origin(coerce(item, typing.get_args(kind)[0], is_text) for item in items)
    if from_flag and isinstance(value, str) and kind is not str:
        value = parse_literal(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Word the differences between two flat tables. It is empty if there are none."""
    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return ", ".join(
        f"{key} was {before.get(key, 'unset')} and is {now.get(key, 'unset')}" for key in changed
    )
