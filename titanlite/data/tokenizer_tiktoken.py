"""Tokenizers that tiktoken runs: its named encodings, files of ranks, and our saved form."""

import base64
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from titanlite.config.load import read_json
from titanlite.data import declared_tokens, tiktoken_file
from titanlite.data.chat_template import read_chat_template
from titanlite.data.tokenizer_base import VARIED_TEXT, Offsets, Tokenizer, find_ends, required_eos
from titanlite.errors import UserError

SAVED_TIKTOKEN = "tiktoken.json"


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
        self.bos, eos = ends or find_ends({}, added.get)
        assert eos is not None
        self.eos = eos

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [
            self.encoding.encode_to_numpy(text, allowed_special=self.in_text, disallowed_special=())
            for text in texts
        ]

    def encode_with_offsets(self, text: str, with_specials: bool) -> Offsets:
        allowed = set(self.added) if with_specials else self.in_text
        ids = self.encoding.encode(text, allowed_special=allowed, disallowed_special=())
        starts = np.array(self.encoding.decode_with_offsets(ids)[1], np.int64)
        # A character may span tokens.
        stops = np.maximum(np.append(starts, len(text))[1:], starts + 1)
        return Offsets(np.array(ids, np.uint32), starts, stops)

    def decode(self, ids: Sequence[int]) -> str:
        return self.encoding.decode([token for token in ids if token in self.assigned])

    def _identity(self) -> Any:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self.ranks.items()}
        saved = {"version": 1, "pattern": self.pattern, "ranks": ranks, "specials": self.added}
        if self.in_text or (self.bos, self.eos) != find_ends({}, self.added.get):
            saved |= {"version": 2, "in_text": sorted(self.in_text), "ends": [self.bos, self.eos]}
        return saved

    def _byte_lengths(self) -> dict[int, int]:
        lengths = {self.added[name]: len(name.encode()) for name in self.in_text}
        return lengths | {rank: len(token) for token, rank in self.ranks.items()}

    def files(self) -> dict[str, str]:
        chat = {"chat_template": self.chat_template} if self.chat_template else {}
        return {SAVED_TIKTOKEN: json.dumps(self._identity() | chat)}


def named_encoding(name: str) -> Tiktoken:
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot fetch the tiktoken encoding {name} ({type(error).__name__}). With no network, "
            "copy TIKTOKEN_CACHE_DIR from a machine that has it, or give a tokenizer.json."
        ) from None
    # tiktoken's README builds one encoding from another through these three attributes.
    return Tiktoken(encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)


def read_saved_tiktoken(file: Path) -> Tiktoken:
    saved = read_json(file)
    if saved.get("version") not in (1, 2):
        raise UserError(
            f"{file} has version {saved.get('version')}, and this titanlite reads 1 and 2. "
            "Upgrade it."
        )
    try:
        ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
        in_text, ends = saved.get("in_text", ()), saved.get("ends")
        tokenizer = Tiktoken(saved["pattern"], ranks, saved["specials"], in_text, ends)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{file} is damaged. Copy it again from where it was written.") from None
    tokenizer.chat_template = saved.get("chat_template")
    return tokenizer


def read_tiktoken_model(file: Path) -> Tiktoken:
    ranks = tiktoken_file.read_ranks(file)
    declared = declared_tokens.read_declared(file.parent, {})
    pattern = tiktoken_file.find_pattern(file, ranks, declared.settings)
    added = tiktoken_file.find_specials(file, ranks, pattern, declared)
    usual = {"bos_token": "[BOS]", "eos_token": "[EOS]"} if pattern == "kimi" else {}
    bos, eos = find_ends(usual | declared.settings, added.get)
    ends = [bos, required_eos(eos, file)]
    ordinary = {i: t.content for i, t in declared.numbered.items() if not t.special}
    in_text = [name for i, name in ordinary.items() if name not in declared.named and i not in ends]
    expression = tiktoken_file.PATTERNS.get(pattern, pattern)
    tiktoken_file.check_pattern(file, expression, VARIED_TEXT)
    tokenizer = Tiktoken(expression, ranks, added, in_text, ends)
    tokenizer.chat_template = read_chat_template(file.parent)
    return tokenizer
