"""The ways to name a tokenizer."""

import contextlib
import logging
from pathlib import Path

import tiktoken

from titanlite import hub
from titanlite.config.load import read_json
from titanlite.data import tiktoken_file
from titanlite.data.declared_tokens import ADDED, MAP, Declared
from titanlite.data.tokenizer_base import Tokenizer
from titanlite.data.tokenizer_hf import HuggingFace
from titanlite.data.tokenizer_tiktoken import (
    SAVED_TIKTOKEN,
    Tiktoken,
    named_encoding,
    read_saved_tiktoken,
    read_tiktoken_model,
)
from titanlite.data.vocab_and_merges import CONVERSION, MERGES, VOCAB
from titanlite.errors import UserError

log = logging.getLogger(__name__)

BUILT_IN = "bytes"
TORCHTITAN_DEFAULT = Path("tests/assets/tokenizer")

FILE_NAMES = (
    *(SAVED_TIKTOKEN, "tokenizer.json", "tokenizer.model", "original/tokenizer.model"),
    *("tiktoken.model", VOCAB),
)
HUB_FILES = (
    *("tokenizer*.json", "tokenizer.model", "tiktoken.model", VOCAB, MERGES),
    *(MAP, ADDED, "*.jinja"),
)


def load_tokenizer(name: str, recorded: str | None = None) -> Tokenizer:
    """Load "bytes", a folder, a tokenizer.json, a tiktoken file or encoding, or a Hub model's.

    `recorded` is the fingerprint in a run that goes on. If the first release's reading of the same
    files has it, that reading is kept. A checkpoint's or shards' own tokenizer keeps theirs.
    """
    path = Path(name).expanduser()
    if path == TORCHTITAN_DEFAULT and not path.exists():
        log.warning("%s does not exist, so the tokenizer is the built-in %r.", name, BUILT_IN)
        name = BUILT_IN
    if name.lower() == BUILT_IN:
        ranks = {bytes([n]): n for n in range(256)}
        return Tiktoken(r"[\s\S]{1,64}", ranks, {"<|endoftext|>": 256})
    if not path.exists() and name.lower() in tiktoken.list_encoding_names():
        return named_encoding(name.lower())
    file = _find_file(name)
    if file.name == SAVED_TIKTOKEN:
        return read_saved_tiktoken(file)
    recorded = recorded or _recorded_beside(file.parent)
    try:
        tokenizer = HuggingFace(file) if _is_json(file) else read_tiktoken_model(file)
        if recorded is None or recorded == tokenizer.fingerprint:
            return tokenizer
        earlier = _as_first_release(file, recorded)
        if earlier is None:
            return tokenizer
    except UserError:
        if (earlier := _as_first_release(file, recorded)) is None:
            raise
    how = "with Llama 3's pattern and special tokens"
    if _is_json(file):
        how = "without the tokens that only the files beside it declare"
    log.warning("%s is read as it was when this run or these shards began: %s.", file, how)
    return earlier


def file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)


def _find_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.exists() and hub.is_hub_name(name):
        path = hub.download_model(name, HUB_FILES)
    if not path.exists():
        raise UserError(
            f"the tokenizer {name} does not exist. Give a folder, a tokenizer.json, a tiktoken "
            f"model file or encoding, a Hub name or {BUILT_IN!r} (model.hf_assets_path in a config)."
        )
    file = file_in(path) if path.is_dir() else path
    if file is None:
        raise UserError(f"{path} has neither a tokenizer.json nor a tiktoken model. {CONVERSION}")
    return file


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _recorded_beside(folder: Path) -> str | None:
    """Return the fingerprint in the checkpoint or the shards whose tokenizer this folder is."""
    if folder.name == "tokenizer":
        with contextlib.suppress(UserError, KeyError, TypeError):
            return read_json(folder.with_name("state.json"))["data"]["tokenizer"]
        with contextlib.suppress(UserError, KeyError, TypeError):
            return read_json(folder.with_name("manifest.json"))["tokenizer"]["fingerprint"]
    return None


def _as_first_release(file: Path, fingerprint: str | None) -> Tokenizer | None:
    """Return the first release's reading of the file, if that has this fingerprint."""
    if fingerprint is None:
        return None
    earlier: Tokenizer
    try:
        if _is_json(file):
            earlier = HuggingFace(file, as_first_release=True)
        else:
            ranks, nothing = tiktoken_file.read_ranks(file), Declared({}, {}, [])
            added = tiktoken_file.find_specials(file, ranks, "llama3", nothing)
            earlier = Tiktoken(tiktoken_file.PATTERNS["llama3"], ranks, added)
    except (UserError, KeyError, TypeError):
        return None
    return earlier if earlier.fingerprint == fingerprint else None
