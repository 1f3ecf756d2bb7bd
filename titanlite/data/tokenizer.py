"""One interface to tiktoken encodings and Hugging Face tokenizers, and the ways to name one.

Text that looks like a special token, such as `<|endoftext|>`, is always ordinary text.
"""

import base64
import functools
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tokenizers

from titanlite import hub
from titanlite.config.load import read_json, read_text
from titanlite.data.chat_template import read_chat_template
from titanlite.errors import UserError

log = logging.getLogger(__name__)

BUILT_IN = "bytes"
TORCHTITAN_DEFAULT = Path("tests/assets/tokenizer")
SAVED_TIKTOKEN = "tiktoken.json"

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPECIALS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
        *(f"reserved_special_token_{n}" for n in range(3, 248)),
    )
]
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
    def __init__(self, pattern: str, ranks: dict[bytes, int], specials: dict[str, int]) -> None:
        self.pattern, self.ranks, self.specials = pattern, ranks, specials
        self.encoding = tiktoken.Encoding(
            "titanlite", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials
        )
        self.vocab_size = self.encoding.n_vocab
        self.assigned = {*ranks.values(), *specials.values()}  # Some encodings leave gaps.
        self.bos = next((specials[name] for name in USUAL_BOS if name in specials), None)
        self.eos = next(specials[name] for name in USUAL_EOS if name in specials)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [self.encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.encoding.decode([token for token in ids if token in self.assigned])

    def _identity(self) -> Any:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self.ranks.items()}
        return {"version": 1, "pattern": self.pattern, "ranks": ranks, "specials": self.specials}

    def _byte_lengths(self) -> dict[int, int]:
        return {rank: len(token) for token, rank in self.ranks.items()}

    def files(self) -> dict[str, str]:
        return {SAVED_TIKTOKEN: json.dumps(self._identity())}


class HuggingFace(Tokenizer):
    def __init__(self, file: Path) -> None:
        self.source = read_text(file)
        try:
            self.inner = tokenizers.Tokenizer.from_str(self.source)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{file} is not a tokenizer.json: {error}.") from None
        self.inner.no_truncation()
        self.inner.no_padding()
        self.vocab_size = max(self.inner.get_vocab().values(), default=0) + 1
        self.settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (path := file.with_name(name)).exists():
                self.settings |= read_json(path)
        if template := read_chat_template(file.parent):
            self.settings["chat_template"] = template
        self.bos = self._special("bos_token", USUAL_BOS)
        eos = self._special("eos_token", USUAL_EOS)
        if eos is None:
            raise UserError(
                f"{file} has no known end-of-text token. Name it in a tokenizer_config.json in "
                'the same folder, as {"eos_token": "..."}.'
            )
        self.eos = eos
        # Only tokens marked special are left alone in text, and some files do not mark these two.
        added = self.inner.get_added_tokens_decoder()
        self.inner.add_special_tokens(
            [added[i].content for i in (self.bos, eos) if i in added and not added[i].special]
        )
        self.inner.encode_special_tokens = True

    def _special(self, key: str, usual: Sequence[str]) -> int | None:
        """Return the id of the token that the settings name, or else of the first usual one."""
        names = usual
        if key in self.settings:
            named = self.settings[key]
            names = [named["content"] if isinstance(named, dict) else named]
        for name in names:
            if name and (token := self.inner.token_to_id(name)) is not None:
                return token
        return None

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
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | self.settings
        settings |= {k: None if i is None else self.inner.id_to_token(i) for k, i in names.items()}
        return {
            "tokenizer.json": self.source,
            "tokenizer_config.json": json.dumps(settings, indent=2),
        }


def load_tokenizer(name: str) -> Tokenizer:
    """Load "bytes", a folder, a tokenizer.json, a tiktoken file or encoding, or a Hub model's."""
    path = Path(name).expanduser()
    if path == TORCHTITAN_DEFAULT and not path.exists():
        log.warning("%s does not exist, so the tokenizer is the built-in %r.", name, BUILT_IN)
        name = BUILT_IN
    if name.lower() == BUILT_IN:
        ranks = {bytes([n]): n for n in range(256)}
        return Tiktoken(r"[\s\S]{1,64}", ranks, {"<|endoftext|>": 256})
    if not path.exists() and name.lower() in tiktoken.list_encoding_names():
        return _named_encoding(name.lower())
    if not path.exists() and hub.is_hub_name(name):
        patterns = ["tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "*.jinja"]
        path = hub.download_model(name, patterns)
    if path.is_dir():
        names = (SAVED_TIKTOKEN, "tokenizer.json", "tokenizer.model", "original/tokenizer.model")
        found = next((path / n for n in names if (path / n).is_file()), None)
        if found is None:
            raise UserError(f"{path} has neither a tokenizer.json nor a tokenizer.model. Add one.")
        path = found
    if not path.exists():
        raise UserError(
            f"the tokenizer {name} does not exist. Give a folder, a tokenizer.json, a tiktoken "
            f"model file or encoding, a Hub name or {BUILT_IN!r} (model.hf_assets_path in a config)."
        )
    if path.name == SAVED_TIKTOKEN:
        saved = read_json(path)
        ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
        return Tiktoken(saved["pattern"], ranks, saved["specials"])
    return HuggingFace(path) if path.suffix.lower() == ".json" else _read_tiktoken_model(path)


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


def _read_tiktoken_model(file: Path) -> Tiktoken:
    """Read the ranks, which are all that the file holds. The rest is taken to be Llama 3's."""
    ranks = {}
    for number, line in enumerate(file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise UserError(
                f"{file}, line {number}: not a line of a tiktoken model (base64, a space, a rank). "
                "For a SentencePiece model, give its tokenizer.json."
            ) from None
    if any(bytes([n]) not in ranks for n in range(256)) or len(set(ranks.values())) < len(ranks):
        raise UserError(
            f"{file} lacks single bytes or repeats a rank. Is it cut off? Fetch it again."
        )
    first = max(ranks.values()) + 1
    specials = {name: first + n for n, name in enumerate(LLAMA3_SPECIALS)}
    return Tiktoken(LLAMA3_PATTERN, ranks, specials)
