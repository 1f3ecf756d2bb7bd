"""Command-line overrides, in every form that torchtitan's parsers have accepted."""

from collections.abc import Callable, Sequence

from titanlite.config.keys import BOOLEANS
from titanlite.errors import UserError


def normalise(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def parse_flags(
    words: Sequence[str], kind_of: Callable[[str], type | None]
) -> tuple[list[str], list[tuple[str, str | None]]]:
    """Split `words` into bare arguments and (key, text) pairs. `None` resets a key.

    `kind_of` returns a key's type, such as `bool` or `list`, or None if the key is unknown.
    """
    bare, pairs = [], []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            bare.append(word)
            continue
        flag, equals, text = word.removeprefix("--").partition("=")
        key = normalise(flag)
        section, _, name = key.rpartition(".")
        positive = f"{section}.{name.removeprefix('no_')}"
        value_follows = bool(rest) and not rest[0].startswith("--")
        if equals:
            pass
        elif positive != key and kind_of(positive) is bool:
            key, text = positive, "false"
        elif kind_of(key) is bool:
            text = rest.pop(0) if value_follows and rest[0].lower() in BOOLEANS else "true"
        elif value_follows:
            text = rest.pop(0)
            while kind_of(key) is list and rest and not rest[0].startswith("--"):
                if rest[0].lower().endswith(".toml"):
                    break
                text += "," + rest.pop(0)
        elif kind_of(key) is None:
            text = "true"
        else:
            raise UserError(f"{word} needs a value, as in {word}=VALUE.")
        pairs.append((key, None if text == "None" else text))
    return bare, pairs
