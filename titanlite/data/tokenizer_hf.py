"""Tokenizers that Hugging Face's library runs, with the tokens that their folder declares."""

import functools
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from titanlite.config.load import read_text
from titanlite.data import declared_tokens
from titanlite.data.chat_template import read_chat_template
from titanlite.data.declared_tokens import CONFIG, DECODER, MAP, Declared, read_optional
from titanlite.data.tokenizer_base import Offsets, Tokenizer, find_ends, required_eos
from titanlite.data.vocab_and_merges import VOCAB, as_tokenizer_json
from titanlite.errors import UserError

log = logging.getLogger(__name__)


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
            self._apply_prefix_space()
        self.vocab_size = max(self.inner.get_vocab().values(), default=0) + 1
        if template := read_chat_template(file.parent):
            self.settings["chat_template"] = self.chat_template = template
        self.added = self._added_tokens()
        self.bos, eos = find_ends(self.settings, self.inner.token_to_id)
        if (
            not as_first_release
        ):  # RoBERTa ends with </s>, and has <|endoftext|> as an ordinary token.
            marked = {token["content"]: index for index, token in self.added.items()}
            marked_eos = find_ends(self.settings, marked.get)[1]
            eos = eos if marked_eos is None else marked_eos
        self.eos = required_eos(eos, file)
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

    def _apply_prefix_space(self) -> None:
        splitter, wanted = self.inner.pre_tokenizer, self.settings.get("add_prefix_space")
        is_byte_level = isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
        if is_byte_level and isinstance(wanted, bool) and splitter.add_prefix_space != wanted:
            splitter.add_prefix_space = wanted
            described = json.loads(self.source)
            described["pre_tokenizer"]["add_prefix_space"] = wanted
            self.source = json.dumps(described, ensure_ascii=False)

    def can_read(self, shards: Path, fingerprint: str) -> bool:
        if fingerprint == self.fingerprint:
            return True
        try:
            earlier = HuggingFace(self.file, as_first_release=True)
        except (UserError, KeyError, TypeError):
            return False
        if earlier.fingerprint != fingerprint or earlier.eos != self.eos:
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

    def encode_with_offsets(self, text: str, with_specials: bool) -> Offsets:
        inner = self._with_specials if with_specials else self.inner
        encoded = inner.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
        return Offsets(np.array(encoded.ids, np.uint32), starts, stops)

    @functools.cached_property
    def _with_specials(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.inner.to_str())

    def named_tokens(self) -> dict[str, str]:
        named = {
            k: v
            for k, v in self.settings.items()
            if k.endswith("_token") and isinstance(v, str | dict)
        }
        return super().named_tokens() | {k: declared_tokens.content(v) for k, v in named.items()}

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
