"""The tokens that a folder declares beside its vocabulary, read as transformers 5 reads them."""

from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken

from titanlite.config.load import read_json
from titanlite.errors import UserError

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
DECODER = "added_tokens_decoder"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
LISTS = ("extra_special_tokens", "additional_special_tokens")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Declared(NamedTuple):
    settings: dict[str, Any]
    """tokenizer_config.json and special_tokens_map.json, merged."""
    numbered: dict[int, AddedToken]
    """The tokens that are listed with an id, in the order of those ids."""
    named: list[str]
    """The special tokens that are only named, in the order in which new ones get their ids."""


def read_declared(folder: Path, own: dict[int, AddedToken]) -> Declared:
    """Read the folder's declarations. `own` are the added tokens of its tokenizer.json."""
    config, mapped = read_optional(folder / CONFIG), read_optional(folder / MAP)
    try:
        if DECODER in config:  # This table replaces the two older files.
            settings, named = mapped | config, _named(config)
            numbered = {int(index): _added(token) for index, token in config[DECODER].items()}
        else:
            settings = config | mapped | {key: config[key] for key in LISTS if config.get(key)}
            named = _named(settings)
            numbered = {
                int(index): AddedToken(name, special=name in named, normalized=name not in named)
                for name, index in read_optional(folder / ADDED).items()
            }
            numbered |= own
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        files = " or ".join(name for name in (CONFIG, MAP, ADDED) if (folder / name).exists())
        raise UserError(
            f"{folder}: {files} declares a token wrongly ({error}). A token is a string or "
            '{"content": "..."}, and an id is a whole number.'
        ) from None
    return Declared(settings, dict(sorted(numbered.items())), named)


def read_optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def content(token: Any) -> str:
    name = token["content"] if isinstance(token, dict) else token
    if not isinstance(name, str):
        raise TypeError(f"{str(name)[:40]} is not a string")
    return name


def describe(token: AddedToken) -> dict[str, Any]:
    return {"content": token.content} | {flag: getattr(token, flag) for flag in FLAGS}


def only_of(settings: dict[str, Any], vocabulary: set[str]) -> dict[str, Any]:
    """Return the settings without the names that would add a token to `vocabulary`."""

    def is_known(token: Any) -> bool:
        return not _is_token(token) or content(token) in vocabulary

    kept = {k: v for k, v in settings.items() if not k.endswith("_token") or is_known(v)}
    for key in LISTS:
        if isinstance(kept.get(key), list):
            kept[key] = list(filter(is_known, kept[key]))
        elif isinstance(kept.get(key), dict):
            kept[key] = {role: token for role, token in kept[key].items() if is_known(token)}
    return kept


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _added(token: dict[str, Any]) -> AddedToken:
    return AddedToken(content(token), **{flag: token[flag] for flag in FLAGS if flag in token})


def _named(settings: dict[str, Any]) -> list[str]:
    tokens = [settings.get(role) for role in ROLES]
    tokens += [v for k, v in settings.items() if k.endswith("_token") and _is_token(v)]
    tokens += (settings.get("model_specific_special_tokens") or {}).values()
    extra, additional = (settings.get(key) or [] for key in LISTS)
    if isinstance(extra, dict):
        tokens += extra.values()
    elif extra:
        additional = extra
    if not isinstance(additional, list):
        raise TypeError("the additional special tokens are not a list")
    return list(dict.fromkeys(content(token) for token in (*tokens, *additional) if token))
