"""One interface to tiktoken encodings and Hugging Face tokenizers, and the ways to name one.

Text that looks like a special token, such as `<|endoftext|>`, is always ordinary text.
"""

import base64
import contextlib
import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tokenizers

from titanlite import hub
from titanlite.config.load import read_json, read_text
from titanlite.data import declared_tokens, tiktoken_file
from titanlite.data.chat_template import read_chat_template
from titanlite.data.declared_tokens import ADDED, CONFIG, DECODER, MAP, Declared, read_optional
from titanlite.data.vocab_and_merges import CONVERSION, MERGES, VOCAB, as_tokenizer_json
from titanlite.errors import UserError

log = logging.getLogger(__name__)

BUILT_IN = "bytes"
TORCHTITAN_DEFAULT = Path("tests/assets/tokenizer")
SAVED_TIKTOKEN = "tiktoken.json"

FILE_NAMES = (
    *(SAVED_TIKTOKEN, "tokenizer.json", "tokenizer.model", "original/tokenizer.model"),
    *("tiktoken.model", VOCAB),
)
HUB_FILES = (
    *("tokenizer*.json", "tokenizer.model", "tiktoken.model", VOCAB, MERGES),
    *(MAP, ADDED, "*.jinja"),
)
VARIED_TEXT = (
    "It's 1234567 o'clock, I'LL say: camelCase HTTPServer snake_case x=[1.50]; a/b\r\n\n\t  end  \n"
    "Cr\u00e8me, cafe\u0301 \ufb01n. \u041c\u0438\u0440 \u0627\u0644\u0639\u0631\u0628\u064a\u0629 "
    "\u0939\u093f\u0928\u094d\u0926\u0940 \u65e5\u672c\u8a9e\u306eAI\u3068\u4e2d\u6587\u3002 \U0001f642"
)

USUAL_BOS = (
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "<s>",
    "<bos>",
)
USUAL_EOS = (
    "<|end_of_text|>",
    "<|endoftext|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "</s>",
    "<eos>",
)


class Tokenizer:
    """A document is `bos` (if there is one that differs from `eos`), its text, then `eos`."""

    vocab_size: int
    bos: int | None
    eos: int
    specials: dict[str, int]
    """The tokens that no text gives."""

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def files(self) -> dict[str, str]:
        """Return the files of a folder that `load_tokenizer` reads back as an equal tokenizer."""
        raise NotImplementedError

    def _identity(self) -> Any:
        raise NotImplementedError

    def _byte_lengths(self) -> dict[int, int]:
        raise NotImplementedError

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        lengths = self._byte_lengths()
        return np.array([lengths.get(token, 0) for token in range(self.vocab_size + 1)])

    def byte_count(self, ids: np.ndarray) -> int:
        """Count the bytes of text that these tokens stand for. Special tokens stand for none."""
        return int(self._lengths.take(ids, mode="clip").sum())

    @functools.cached_property
    def fingerprint(self) -> str:
        described = json.dumps([self._identity(), self.opening, self.eos], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def can_read(self, shards: Path, fingerprint: str) -> bool:
        """Return whether shards that record this fingerprint are in this tokenizer's ids."""
        return fingerprint == self.fingerprint

    @property
    def opening(self) -> list[int]:
        return [] if self.bos in (None, self.eos) else [self.bos]  # type: ignore[list-item]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files().items():
            (folder / name).write_text(text, encoding="utf-8")


class Tiktoken(Tokenizer):
    def __init__(
        self,
        pattern: str,
        ranks: dict[bytes, int],
        added: dict[str, int],
        in_text: Collection[str] = (),
        ends: Sequence[int | None] | None = None,
    ) -> None:
        """Of the `added` tokens, text gives only those `in_text`. `ends` are BOS and EOS."""
        self.pattern, self.ranks, self.added, self.in_text = pattern, ranks, added, set(in_text)
        self.specials = {name: rank for name, rank in added.items() if name not in self.in_text}
        self.encoding = tiktoken.Encoding(
            "titanlite", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added
        )
        self.vocab_size = self.encoding.n_vocab
        self.assigned = {*ranks.values(), *added.values()}  # Some encodings leave gaps.
        self.bos, eos = ends or _ends({}, added.get)
        assert eos is not None
        self.eos = eos

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [
            self.encoding.encode_to_numpy(text, allowed_special=self.in_text, disallowed_special=())
            for text in texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.encoding.decode([token for token in ids if token in self.assigned])

    def _identity(self) -> Any:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self.ranks.items()}
        saved = {"version": 1, "pattern": self.pattern, "ranks": ranks, "specials": self.added}
        if self.in_text or (self.bos, self.eos) != _ends({}, self.added.get):
            saved |= {"version": 2, "in_text": sorted(self.in_text), "ends": [self.bos, self.eos]}
        return saved

    def _byte_lengths(self) -> dict[int, int]:
        lengths = {self.added[name]: len(name.encode()) for name in self.in_text}
        return lengths | {rank: len(token) for token, rank in self.ranks.items()}

    def files(self) -> dict[str, str]:
        return {SAVED_TIKTOKEN: json.dumps(self._identity())}


class HuggingFace(Tokenizer):
    def __init__(self, file: Path, as_first_release: bool = False) -> None:
        """The first release added none of the tokens that the files beside this one declare."""
        self.file = file
        self.source = as_tokenizer_json(file) if file.name == VOCAB else read_text(file)
        try:
            self.inner = tokenizers.Tokenizer.from_str(self.source)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{file} is not a tokenizer.json: {error}.") from None
        self.inner.no_truncation()
        self.inner.no_padding()
        if as_first_release:
            self.settings = read_optional(file.with_name(MAP))
            self.settings |= read_optional(file.with_name(CONFIG))
        else:
            own = self.inner.get_added_tokens_decoder()
            declared = declared_tokens.read_declared(file.parent, own)
            self.settings = declared.settings
            self._add(declared)
        self.vocab_size = max(self.inner.get_vocab().values(), default=0) + 1
        if template := read_chat_template(file.parent):
            self.settings["chat_template"] = template
        self.bos, eos = _ends(self.settings, self.inner.token_to_id)
        self.eos = _required_eos(eos, file)
        self.added = self._added_tokens()
        # Only tokens marked special are left alone in text, and some files do not mark these two.
        ends = [self.added[i] for i in (self.bos, self.eos) if i in self.added]
        self.inner.add_special_tokens([token["content"] for token in ends if not token["special"]])
        self.inner.encode_special_tokens = True
        self.specials = {t["content"]: i for i, t in self._added_tokens().items() if t["special"]}

    def _added_tokens(self) -> dict[int, dict[str, Any]]:
        added = sorted(self.inner.get_added_tokens_decoder().items())
        return {index: declared_tokens.describe(token) for index, token in added}

    def _add(self, declared: Declared) -> None:
        """Give new tokens the next free ids, as transformers does, whatever ids they claim."""
        before = self._added_tokens()
        own = {token["content"]: token for token in before.values()}
        listed = {token.content for token in declared.numbered.values()}
        named = [name for name in declared.named if name not in listed and name not in own]
        for token in [*declared.numbered.values(), *map(tokenizers.AddedToken, named)]:
            if own.get(token.content) == declared_tokens.describe(token):
                continue
            token.special = token.special or token.content in declared.named
            is_new = self.inner.token_to_id(token.content) is None
            is_in_text = token.content in own and not own[token.content]["special"]
            # To list a special token again would change the fingerprint, and no id.
            if is_new or is_in_text or not token.special:
                self.inner.add_tokens([token])
        if (after := self._added_tokens()) != before:
            added = [{"id": index} | token for index, token in after.items()]
            described = json.loads(self.source) | {"added_tokens": added}
            self.source = json.dumps(described, ensure_ascii=False)

    def can_read(self, shards: Path, fingerprint: str) -> bool:
        if fingerprint == self.fingerprint:
            return True
        earlier = _as_first_release(self.file, fingerprint)
        if earlier is None or earlier.eos != self.eos:
            return False
        log.warning(
            "%s was prepared without the tokens that only the files beside %s declare. Prepare it "
            "again to have them.",
            shards,
            self.file,
        )
        return True

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self.inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, dtype=np.uint32) for each in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(ids), skip_special_tokens=False)

    def _identity(self) -> Any:
        described = json.loads(self.source)
        parts = ("model", "normalizer", "pre_tokenizer", "added_tokens")
        return [described.get(part) for part in parts]

    def _byte_lengths(self) -> dict[int, int]:
        byte_level = "ByteLevel" in repr(self.inner.decoder) + repr(self.inner.pre_tokenizer)
        lengths = {
            i: len(token) if byte_level else len(re.sub(r"<0x..>|\u2581", " ", token).encode())
            for token, i in self.inner.get_vocab().items()
        }
        for i, token in self.inner.get_added_tokens_decoder().items():
            lengths[i] = 0 if token.special else len(token.content.encode())
        return lengths

    def files(self) -> dict[str, str]:
        names = {"bos_token": self.bos, "eos_token": self.eos}
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings |= declared_tokens.only_of(self.settings, set(self.inner.get_vocab()))
        settings |= {k: None if i is None else self.inner.id_to_token(i) for k, i in names.items()}
        if DECODER in settings:
            settings[DECODER] = self.added
        return {"tokenizer.json": self.source, CONFIG: json.dumps(settings, indent=2)}


def _ends(
    settings: dict[str, Any], id_of: Callable[[str], int | None]
) -> tuple[int | None, int | None]:
    """Return the ids of the BOS and EOS that the settings name, or else of the first usual ones."""

    def find(key: str, names: Sequence[str]) -> int | None:
        if key in settings:
            names = [declared_tokens.content(settings[key])] if settings[key] else []
        return next((token for token in map(id_of, names) if token is not None), None)

    return find("bos_token", USUAL_BOS), find("eos_token", USUAL_EOS)


def _required_eos(eos: int | None, file: Path) -> int:
    if eos is None:
        raise UserError(
            f"{file} has no known end-of-text token. Name it in a {CONFIG} in the same folder, as "
            '{"eos_token": "..."}.'
        )
    return eos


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
        return _named_encoding(name.lower())
    file = _find_file(name)
    if file.name == SAVED_TIKTOKEN:
        return _read_saved_tiktoken(file)
    recorded = recorded or _recorded_beside(file.parent)
    try:
        tokenizer = HuggingFace(file) if _is_json(file) else _read_tiktoken_model(file)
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


def _named_encoding(name: str) -> Tiktoken:
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot fetch the tiktoken encoding {name} ({type(error).__name__}). With no network, "
            "copy TIKTOKEN_CACHE_DIR from a machine that has it, or give a tokenizer.json."
        ) from None
    # tiktoken's README builds one encoding from another through these three attributes.
    return Tiktoken(encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)


def _read_saved_tiktoken(file: Path) -> Tiktoken:
    saved = read_json(file)
    if saved.get("version") not in (1, 2):
        raise UserError(
            f"{file} has version {saved.get('version')}, and this titanlite reads 1 and 2. "
            "Upgrade it."
        )
    try:
        ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
        in_text, ends = saved.get("in_text", ()), saved.get("ends")
        return Tiktoken(saved["pattern"], ranks, saved["specials"], in_text, ends)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{file} is damaged. Copy it again from where it was written.") from None


def _read_tiktoken_model(file: Path) -> Tiktoken:
    ranks = tiktoken_file.read_ranks(file)
    declared = declared_tokens.read_declared(file.parent, {})
    pattern = tiktoken_file.find_pattern(file, ranks, declared.settings)
    added = tiktoken_file.find_specials(file, ranks, pattern, declared)
    usual = {"bos_token": "[BOS]", "eos_token": "[EOS]"} if pattern == "kimi" else {}
    bos, eos = _ends(usual | declared.settings, added.get)
    ends = [bos, _required_eos(eos, file)]
    ordinary = {i: t.content for i, t in declared.numbered.items() if not t.special}
    in_text = [name for i, name in ordinary.items() if name not in declared.named and i not in ends]
    expression = tiktoken_file.PATTERNS.get(pattern, pattern)
    tiktoken_file.check_pattern(file, expression, VARIED_TEXT)
    return Tiktoken(expression, ranks, added, in_text, ends)
