"""Hashes the training data behind the steps, and checks it against a checkpoint's on a resume."""

import logging
import threading
import time
from collections.abc import Container, Mapping
from typing import Any

from titanlite.data.corpus import Corpus
from titanlite.data.identity import TokenHash
from titanlite.data.plugin_source import PluginSource
from titanlite.data.token_source import TokenSource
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


def changed_sources(state: Mapping[str, Any], corpus: Corpus, among: Container[int]) -> list[str]:
    """Say which sources, `among` those numbers, have other tokens than they had in a checkpoint's `state`."""
    return [
        f"source {number + 1}'s content is other tokens"
        for number, source in enumerate(corpus.sources)
        if number in among and not has_same_tokens(state, number, source)
    ]


def has_same_tokens(
    state: Mapping[str, Any], number: int, source: TokenSource | PluginSource
) -> bool:
    """Whether `source` has the tokens of the source with that `number` in a checkpoint's `state`."""
    before = state["data"]["sources"][number]["content"]
    if isinstance(source, TokenSource) and HASHES not in state:
        return before == source.opened.first_release_fingerprint()
    is_same = before == source.identity["content"]
    if isinstance(source, TokenSource) and is_same and source.opened.hash:
        return _compare(source.opened.name, source.opened.hash, state[HASHES][number])
    return is_same


def _compare(name: str, now: TokenHash, record: dict[str, Any]) -> bool:
    before = now.hashed_by(record)
    if record["stamp"] == now.stamp:
        now.take_up(before)
        return True
    log.info("%s has been copied or touched, so its tokens are compared.", name)
    if before.tokens < len(now.stream):
        log.warning(
            f"Only {before.tokens:,} tokens of {name} were hashed before its files changed. The "
            "rest is compared by its length and by samples."
        )
    return now.hash_of_first(before.tokens) == before
