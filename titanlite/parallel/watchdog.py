"""Ends a job in which a rank is dead or stuck, and says which rank and where.

A thread on each rank watches its count of collectives. When that stalls, or a collective fails,
the rank raises an alarm in the job's key-value store, and every live rank answers with its count
and its stack. The rank that gives no answer, or else the one that is behind, is to blame.

A save makes no collectives for as long as it likes. Meanwhile each rank watches the next one's
heartbeat instead, which tells a slow disk from a frozen rank or a cut link.

NCCL does not tell a rank that another has gone. So no timeout is waited for where the cause is plain:
a rank that fails raises the alarm itself, and a dead one's neighbour does so for it.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from titanlite.errors import gist
from titanlite.output import say_once
from titanlite.parallel.lifeline import Lifeline
from titanlite.parallel.world import World, all_arrive

POLL_SECONDS = 0.5
ANSWER_SECONDS = 4


class Watchdog:
    def __init__(self, world: World, seconds: int) -> None:
        self.world, self.ranks = world, world.layout.ranks
        self.hosts = world.gather(socket.gethostname())
        self.store = world.new_store()
        self.trainer = threading.get_ident()
        self.patient = self.leaving = False
        self.moved = self.heard = time.monotonic()
        self.closed = threading.Event()
        self.alarm: str | None = None
        """Why the job must end now."""
        self.ending = threading.Lock()
        self.set_timeout(seconds)

    def __enter__(self) -> Self:
        if self.ranks > 1:
            self.lifeline = Lifeline(self.world)
            targets = self._watch, self._listen
            self.threads = [threading.Thread(target=target, daemon=True) for target in targets]
            for thread in self.threads:
                thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: Any) -> None:
        if self.ranks == 1:
            return
        self.leaving = True
        if error is None:
            self._wait_for_all()
        elif isinstance(error, RuntimeError):
            self.end_if_peer_lost(error)
        self.closed.set()
        for thread in self.threads:
            thread.join(2 * ANSWER_SECONDS)
        if error is not None:
            self._announce(error)
        self.lifeline.close()

    def _wait_for_all(self) -> None:
        """A rank that left first would be taken for dead."""
        try:
            with self.paused():
                self.world.gather(None)
        except RuntimeError as error:
            self.end_if_peer_lost(error)
            raise

    def _announce(self, error: BaseException) -> None:
        """Raise the alarm, unless every rank is leaving with an error of its own."""
        with contextlib.suppress(RuntimeError):
            alone = not all_arrive(self.store, "failed", self.ranks, ANSWER_SECONDS)
            if alone and self.store.add("alarm", 1) == 1:
                who = f"rank {self.world.rank} on {self.hosts[self.world.rank]}"
                self.store.set("verdict", f"{who} failed with {gist(error)}.")
            # The store may live in rank 0's process, and others still read it.
            if self.world.rank == 0:
                time.sleep(4 * POLL_SECONDS if alone else 0.2)

    def end_if_peer_lost(self, error: RuntimeError) -> None:
        lost = isinstance(error, dist.DistError) or any(
            word in str(error) for word in ("gloo", "NCCL")
        )
        if lost and self.ranks > 1:
            # Its first sentence, without the place in the backend's source.
            reason = re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(error)))[0]
            self._end(
                f"a collective failed ({reason[:160]})", traceback.format_tb(error.__traceback__)
            )

    def set_timeout(self, seconds: int) -> None:
        self.seconds, self.moved = seconds, time.monotonic()
        # The backend's own timeout names no rank, so it is only the second line of defence.
        self.world.set_timeout(seconds + 5 * ANSWER_SECONDS)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that may take as long as it needs, such as a save."""
        self.patient = True
        try:
            yield
        finally:
            self.moved, self.patient = time.monotonic(), False

    def _progress(self) -> int:
        # Private in 2.11 to 2.14.
        return sum(group._get_sequence_number_for_group() for group in self.world.groups)

    def _listen(self) -> None:
        """On a thread of its own, because a cut link makes the store hang."""
        mine, neighbour = (f"beat/{(self.world.rank + n) % self.ranks}" for n in (0, 1))
        last = 0
        try:
            while not self.closed.wait(POLL_SECONDS):
                self.store.add(mine, 1)
                if (beat := self.store.add(neighbour, 0)) != last:
                    last, self.heard = beat, time.monotonic()
                if self.store.check(["alarm"]):
                    self.alarm = "another rank raised the alarm"
                    return
        except RuntimeError as error:
            if isinstance(error, dist.DistNetworkError) and not self.leaving:
                self.alarm = "the connection to the job's store closed"

    def _watch(self) -> None:
        seen = self._progress(), self.world.forwards
        while not self.closed.wait(POLL_SECONDS):
            if (now := (self._progress(), self.world.forwards)) != seen:
                seen, self.moved = now, time.monotonic()
            elif self.patient:
                self.moved = max(self.moved, self.heard)
            if cause := self._cause_to_end():
                self._end(cause, traceback.format_stack(sys._current_frames()[self.trainer]))

    def _cause_to_end(self) -> str | None:
        if (broken_at := self.lifeline.broken_at) is not None and not self.leaving:
            if self.heard > broken_at + 2 * POLL_SECONDS:
                # The neighbour lives. A firewall may close a connection that has long been idle.
                self.lifeline.broken_at = None
            elif time.monotonic() > broken_at + ANSWER_SECONDS:
                return f"the connection to rank {self.lifeline.neighbour} closed"
        if time.monotonic() - self.moved > self.seconds:
            return (
                f"no progress for {self.seconds} s (comm.train_timeout_seconds, or "
                "init_timeout_seconds in the first step)"
            )
        return self.alarm

    def _end(self, cause: str, stack: list[str]) -> NoReturn:
        self.ending.acquire()  # Never released: the first thread here ends the process.
        # PyTorch's wrappers are so many that they would crowd out the frames that say where.
        own = [
            frame for frame in stack[:-1] if os.path.dirname(torch.__file__) + os.sep not in frame
        ]
        frames = "".join([*own[-20:], *stack[-1:]])
        verdicts = [
            f"{cause}. The node of rank 0 ({self.hosts[0]}) does not answer: it is dead, or the "
            f"link to it is down.\nThis node's ranks were waiting at:\n{frames}"
        ]

        linger_s = 2 * POLL_SECONDS

        def confer() -> None:
            nonlocal linger_s
            with contextlib.suppress(RuntimeError):
                if self.store.add("failed", 0):
                    linger_s = ANSWER_SECONDS
                self.store.set(f"answer/{self.world.rank}", json.dumps([self._progress(), frames]))
                if self.store.add("alarm", 1) == 1:
                    self.store.set("verdict", f"{cause}. {self._blame()}")
                verdicts.append(self.store.get("verdict").decode())

        thread = threading.Thread(target=confer, daemon=True)
        thread.start()
        thread.join(2 * ANSWER_SECONDS)
        say_once(f"error: {verdicts[-1].rstrip()}", topic="watchdog")
        # Others still read the store, which may live in this process. And a rank that failed must
        # print its own error first, since torchrun ends all ranks when one exits.
        time.sleep(linger_s)
        os._exit(1)

    def _blame(self) -> str:
        keys = [f"answer/{rank}" for rank in range(self.ranks)]
        deadline = time.monotonic() + ANSWER_SECONDS
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.1)
        answers = {
            r: json.loads(self.store.get(key))
            for r, key in enumerate(keys)
            if self.store.check([key])
        }

        def named(ranks: list[int]) -> str:
            more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
            return ", ".join(f"rank {r} on {self.hosts[r]}" for r in ranks[:8]) + more

        if silent := [rank for rank in range(self.ranks) if rank not in answers]:
            return (
                f"No answer from {named(silent)}: dead, frozen or cut off.\n"
                f"Rank {self.world.rank} was waiting at:\n{answers[self.world.rank][1]}"
            )
        least = min(progress for progress, _ in answers.values())
        behind = [rank for rank, (progress, _) in answers.items() if progress == least]
        if len(behind) == self.ranks:
            return (
                "All ranks are at the same point, so suspect a GPU, a link or the storage.\n"
                f"Rank 0 is at:\n{answers[0][1]}"
            )
        return (
            f"Behind the others: {named(behind)}.\nRank {behind[0]} is at:\n{answers[behind[0]][1]}"
        )
