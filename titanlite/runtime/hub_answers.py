"""Rank 0 alone asks the Hub, and leaves its answers in the job's store for the other ranks.

A store, unlike a collective, also serves a question that rank 0 asks while the others wait for it.
"""

import contextlib
import functools
import itertools
import json
import math
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from titanlite import hub, torch_private
from titanlite.errors import UserError

PART_CHARS = 2**22
"""A store takes values of up to 8 MB, and a dataset's list of files can be longer."""
_LAUNCHES = itertools.count()


def first_rank_asks_the_hub(timeout: float) -> contextlib.AbstractContextManager[None]:
    """All ranks enter this. The others wait `timeout` seconds for rank 0 to take up a question."""
    if dist.get_world_size() == 1:
        return contextlib.nullcontext()
    return hub.sharing(_Answers(f"titanlite/hub/{next(_LAUNCHES)}", timeout).get)


class _Answers:
    def __init__(self, prefix: str, timeout: float) -> None:
        self.prefix, self.timeout = prefix, timeout
        self.known: dict[str, dict[str, Any]] = {}

    @functools.cached_property
    def store(self) -> dist.Store:
        return dist.PrefixStore(self.prefix, torch_private.default_store().clone())

    def get(self, question: str, ask: Callable[[], Any]) -> Any:
        if question not in self.known:
            text = self._ask(question, ask) if dist.get_rank() == 0 else self._await(question)
            self.known[question] = json.loads(text)
        if "error" in self.known[question]:
            raise UserError(self.known[question]["error"])
        return self.known[question]["answer"]

    def _ask(self, question: str, ask: Callable[[], Any]) -> str:
        self.store.set(f"{question}/asked", "")
        try:
            text = json.dumps({"answer": ask()})
        except UserError as error:
            text = json.dumps({"error": str(error)})
        starts = range(0, len(text), PART_CHARS)
        for number, start in enumerate(starts):
            self.store.set(f"{question}/{number}", text[start : start + PART_CHARS])
        self.store.set(f"{question}/parts", str(len(starts)))
        return text

    def _await(self, question: str) -> str:
        if not self._appears(f"{question}/asked", self.timeout):
            raise UserError(
                f"rank {dist.get_rank()} needs {question} from the Hugging Face Hub, and rank 0 did "
                "not ask within comm.init_timeout_seconds. If that is a path, put it on every node."
            )
        self._appears(f"{question}/parts", math.inf)  # Rank 0's retries come to an end.
        parts = range(int(self.store.get(f"{question}/parts")))
        return b"".join(self.store.get(f"{question}/{number}") for number in parts).decode()

    def _appears(self, key: str, seconds: float) -> bool:
        start = time.monotonic()
        while not self.store.check([key]):
            if (waited := time.monotonic() - start) > seconds:
                return False
            time.sleep(min(0.01 + waited / 10, 1))
        return True
