"""Renders the schema and its values as text: a TOML file, `--help`, and docs/config.md."""

import json
import re
import typing
from collections.abc import Iterator

import tomli_w
from pydantic.fields import FieldInfo

from titanlite.config import keys
from titanlite.config.schema import Config
from titanlite.config.torchtitan import HINTS, LACKING, RENAMED, SWITCHES


def to_toml(config: Config) -> str:
    """Return a file that loads back to `config`."""
    text = tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))
    # TOML lets these control characters stand as they are, and a terminal would obey them.
    return re.sub(r"[\x80-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _describe(field: FieldInfo) -> tuple[str, str]:
    kind = keys.base_type(field.annotation)
    text = " ".join((field.description or "").split())
    if typing.get_origin(kind) is typing.Literal:
        text += f" One of {', '.join(typing.get_args(kind))}."
    default = "unset" if field.default is None else json.dumps(field.default, default=str)
    return default, text


def help_text() -> str:
    return "\n".join(
        "  --{} ({})\n      {}".format(key, *_describe(field))
        for key, field in keys.fields().items()
    )


def _reference_lines() -> Iterator[str]:
    yield "# Config keys\n"
    yield "Generated from `titanlite/config/` by `python -m titanlite.config.render`.\n"
    yield "These are the defaults of a key that a file leaves out. With no file at all, the job is"
    yield "[default.toml](../titanlite/config/default.toml). [training.md](training.md) shows the flags."
    section = ""
    for key, field in keys.fields().items():
        table, _, name = key.rpartition(".")
        if table != section:
            section = table
            yield f"\n## [{section}]\n\n| Key | Default | Meaning |\n|---|---|---|"
        yield "| `{}` | `{}` | {} |".format(name, *_describe(field))
    yield "\n## torchtitan's other keys\n\nA torchtitan key in the tables above is honoured.\n"
    yield "### Older names\n\n| Accepted | Means |\n|---|---|"
    for old, new in (RENAMED | {old: new for old, (new, _, _) in SWITCHES.items()}).items():
        yield f"| `{old}` | `{new}` |"
    yield "\n### Hints\n\nAccepted and not needed. A start-up notice names those that are set.\n"
    yield from (f"- `{key}`" for key in HINTS)
    yield "\n### Features that titanlite lacks\n\n| Key | The only value accepted |\n|---|---|"
    for key, value in LACKING.items():
        yield f"| `{key}` | `{'unset' if value is None else json.dumps(value)}` |"


def reference() -> str:
    return "\n".join(_reference_lines()) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
