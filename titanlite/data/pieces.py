"""Cuts long documents into pieces whose tokens, joined, are those of the whole document."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from titanlite.data.readers import Skipped, Text
from titanlite.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PIECE_CHARS = 2**18
CONTEXT_CHARS = 256
TRIES = 64


class Piece(NamedTuple):
    text: str
    first: bool
    last: bool


def pieces(texts: Iterable[Text | Skipped], tokenizer: Tokenizer) -> Iterator[Piece | Skipped]:
    pending, first = "", True
    for item in texts:
        if isinstance(item, Skipped):
            yield item
            continue
        pending, start = pending + item.text, 0
        while len(pending) - start > PIECE_CHARS + CONTEXT_CHARS:
            end, next_start = _cut(pending, start + PIECE_CHARS, tokenizer)
            yield Piece(pending[start:end], first, last=False)
            start, first = next_start, False
        pending = pending[start:]
        if item.last:
            yield Piece(pending, first, last=True)
            pending, first = "", True


def _cut(text: str, limit: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """Return where a piece ends and the next starts: near `limit`, where a cut changes no token."""
    backwards = text[limit - PIECE_CHARS // 8 : limit][::-1]
    word_ends = (limit - 1 - match.start() for match in re.finditer(r"\W\w", backwards))
    for end in itertools.chain(itertools.islice(word_ends, TRIES), range(limit, limit - TRIES, -1)):
        before, after = text[end - CONTEXT_CHARS : end], text[end : end + CONTEXT_CHARS]
        whole, left = tokenizer.encode(before + after), tokenizer.encode(before)
        # SentencePiece tokenizers put a space before each text, so there the cut drops one.
        for dropped in (0, 1) if after[0] == " " else (0,):
            if left + tokenizer.encode(after[dropped:]) == whole:
                return end, end + dropped
    log.warning(
        "A very long run of text has no token boundary near %r, and is cut there.",
        text[limit : limit + 20],
    )
    return limit, limit
