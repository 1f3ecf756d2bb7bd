"""What every tokenizer offers.

Text that looks like a special token, such as `<|endoftext|>`, is always ordinary text.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from titanlite.data import declared_tokens
from titanlite.data.chat_template import ChatTemplate
from titanlite.data.declared_tokens import CONFIG, MAP
from titanlite.errors import UserError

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


class Offsets(NamedTuple):
    """Tokens, and the characters of a text that each one covers."""

    ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class Tokenizer:
    """A document is `bos` (if there is one that differs from `eos`), its text, then `eos`."""

    vocab_size: int
    bos: int | None
    eos: int
    specials: dict[str, int]
    """The tokens that no text gives."""
    chat_template: ChatTemplate | None = None

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        raise NotImplementedError

    def encode_with_offsets(self, text: str, with_specials: bool) -> Offsets:
        """Only `with_specials`, as for a chat template's own text, can give special tokens."""
        raise NotImplementedError

    def named_tokens(self) -> dict[str, str]:
        """Return the tokens that a chat template knows by name, such as `eos_token`."""
        ends = {"bos_token": self.bos, "eos_token": self.eos}
        return {name: self.decode([token]) for name, token in ends.items() if token is not None}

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


def find_ends(
    settings: dict[str, Any], id_of: Callable[[str], int | None]
) -> tuple[int | None, int | None]:
    """Return the ids of the BOS and EOS that the settings name, or else of the first usual ones."""

    def find(key: str, names: Sequence[str]) -> int | None:
        if key in settings:
            names = [declared_tokens.content(settings[key])] if settings[key] else []
        return next((token for token in map(id_of, names) if token is not None), None)

    return find("bos_token", USUAL_BOS), find("eos_token", USUAL_EOS)


def required_eos(eos: int | None, file: Path) -> int:
    if eos is None:
        raise UserError(
            f"{file} has no known end-of-text token. Name it in a {CONFIG} in the same folder, as "
            f'{{"eos_token": "..."}}, and in {MAP} if that has the key.'
        )
    return eos
