"""Hashes the training data behind the steps, and checks it against a checkpoint's on a resume."""

import logging
import threading
import time
from collections.abc import Mapping
from typing import Any

from titanlite.data.corpus import Corpus, TokenSource
from titanlite.data.identity import TokenHash
from titanlite.errors import UserError

log = logging.getLogger(__name__)

HASHES = "data_hashes"
"""The key in a checkpoint's state. The first release's checkpoints lack it."""
PATIENCE_S = 5
"""A save waits for the hashes until this long after the first step, so that short runs have them."""


class Hashing:
    def __init__(self, corpus: Corpus, enabled: bool) -> None:
        self.hashes = [
            s.opened.hash if isinstance(s, TokenSource) else None for s in corpus.sources
        ]
        self.is_due = enabled and any(self.hashes)
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="data hashes", daemon=True)
        self.patient_until = 0.0

    def start(self) -> None:
        if self.is_due:
            self.is_due, self.patient_until = False, time.monotonic() + PATIENCE_S
            self.thread.start()

    def stop(self) -> None:
        self.stopping.set()
        if self.thread.is_alive():
            self.thread.join(PATIENCE_S)

    def records(self) -> list[dict[str, Any] | None]:
        if self.thread.is_alive():
            self.thread.join(max(0, self.patient_until - time.monotonic()))
        return [each.record() if each else None for each in self.hashes]

    def _run(self) -> None:
        for each in filter(None, self.hashes):
            try:
                each.advance(len(each.stream), self.stopping)
            except UserError as error:
                log.warning("The data's hash is left unfinished: %s", error)


def identity_as_of(state: Mapping[str, Any], corpus: Corpus) -> dict[str, Any]:
    """Return a checkpoint's record of the data, in which a source whose tokens are the corpus's
    has the corpus's fingerprint, and no other has."""
    sources = [dict(source) for source in state["data"]["sources"]]
    for number, (before, source) in enumerate(zip(sources, corpus.sources, strict=False)):
        if not isinstance(source, TokenSource):
            continue
        opened = source.opened
        if HASHES not in state:
            if before["content"] == opened.first_release_fingerprint():
                before["content"] = opened.fingerprint
        elif (
            opened.hash
            and before["content"] == opened.fingerprint
            and not _has_same_tokens(opened.name, opened.hash, state[HASHES][number])
        ):
            before["content"] = "other tokens of the same number"
    return {**state["data"], "sources": sources}


def _has_same_tokens(name: str, now: TokenHash, record: dict[str, Any]) -> bool:
    if now.is_untouched_since(record):
        return True
    before = now.known_of(record)
    if now.hashed != before:
        log.info(f"{name} has been copied or written to, so {before.tokens:,} tokens are compared.")
    if before.tokens < len(now.stream):
        log.warning(
            f"Only {before.tokens:,} tokens of {name} were hashed before its files changed. The "
            "rest is compared by its length and by samples."
        )
    return now.starts_with(before)
