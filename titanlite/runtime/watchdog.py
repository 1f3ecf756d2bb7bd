"""Ends a job in which a rank is dead or stuck, and says which rank and where.

A thread on each rank watches its count of collectives. When that stalls, or a collective fails,
the rank raises an alarm in the job's key-value store, and every live rank answers with its count
and its stack. The rank that gives no answer, or else the one that is behind, is to blame.

A save may go for any length of time without a collective. Meanwhile each rank watches the next
one's heartbeat instead, which tells a slow disk from a frozen rank or a cut link.

NCCL does not tell a rank that another has gone. To avoid waiting for the timeout, a rank that fails
raises the alarm itself, and a dead rank's neighbour raises it in its place.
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

from titanlite import torch_private
from titanlite.errors import RunFailure, gist
from titanlite.output import say_once
from titanlite.parallel.mesh import World, all_arrive
from titanlite.runtime.lifeline import Lifeline
from titanlite.transforms import wrap

POLL_SECONDS = 0.5
ANSWER_SECONDS = 4


def failed_collective(error: RuntimeError) -> str | None:
    """Sum up the error, if it comes from the connection to another rank."""
    if not (isinstance(error, dist.DistError) or "gloo" in str(error) or "NCCL" in str(error)):
        return None
    # Keep the first sentence, without the location in the backend's source.
    reason = re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(error)))[0]
    return f"a collective failed ({reason[:160]})"


@contextlib.contextmanager
def explaining_a_lost_rank(ranks: int) -> Iterator[None]:
    """A rank can also end before the watchdog has started."""
    try:
        yield
    except RuntimeError as error:
        if ranks == 1 or not (cause := failed_collective(error)):
            raise
        time.sleep(ANSWER_SECONDS)  # Meanwhile a launcher ends this rank, and names the right one.
        raise RunFailure(f"{cause}. Look for a rank that ended first, in its own log.") from None


class Watchdog:
    def __init__(self, world: World, seconds: int) -> None:
        self.world, self.ranks = world, world.layout.ranks
        self.hosts = world.gather(socket.gethostname())
        self.store = world.new_store()
        self.trainer = threading.get_ident()
        self.is_paused = self.leaving = False
        self.last_progress = self.last_heartbeat = time.monotonic()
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
        if error is not None and not isinstance(error, KeyboardInterrupt):
            self._announce(error)
        self.lifeline.close()

    def _wait_for_all(self) -> None:
        """Wait until every rank is leaving, since one that left first would be taken for dead."""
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
        if self.ranks > 1 and (cause := failed_collective(error)):
            self._end(cause, traceback.format_tb(error.__traceback__))

    def set_timeout(self, seconds: int) -> None:
        self.seconds, self.last_progress = seconds, time.monotonic()
        # The backend's own timeout names no rank, so it is only the second line of defence.
        self.world.set_timeout(seconds + 5 * ANSWER_SECONDS)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Allow work that may take as long as it needs, such as a save."""
        self.is_paused = True
        try:
            yield
        finally:
            self.last_progress, self.is_paused = time.monotonic(), False

    def _progress(self) -> int:
        return sum(map(torch_private.collectives_started, self.world.groups)) + self.world.replays

    def _listen(self) -> None:
        """Exchange heartbeats and listen for the alarm.

        This has a thread of its own, because a cut link makes the store hang.
        """
        mine, neighbour = f"beat/{self.world.rank}", f"beat/{(self.world.rank + 1) % self.ranks}"
        last = 0
        try:
            while not self.closed.wait(POLL_SECONDS):
                self.store.add(mine, 1)
                if (beat := self.store.add(neighbour, 0)) != last:
                    last, self.last_heartbeat = beat, time.monotonic()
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
                seen, self.last_progress = now, time.monotonic()
            elif self.is_paused:
                self.last_progress = max(self.last_progress, self.last_heartbeat)
            if cause := self._cause_to_end():
                self._end(cause, traceback.format_stack(sys._current_frames()[self.trainer]))

    def _cause_to_end(self) -> str | None:
        if (broken_at := self.lifeline.broken_at) is not None and not self.leaving:
            if self.last_heartbeat > broken_at + 2 * POLL_SECONDS:
                # The neighbour lives. A firewall may close a connection that has long been idle.
                self.lifeline.broken_at = None
            elif time.monotonic() > broken_at + ANSWER_SECONDS:
                return f"the connection to rank {self.lifeline.neighbour} closed"
        if time.monotonic() - self.last_progress > self.seconds:
            return (
                f"no progress for {self.seconds} s (comm.train_timeout_seconds, or "
                "init_timeout_seconds in the first step)"
            )
        return self.alarm

    def _end(self, cause: str, stack: list[str]) -> NoReturn:
        self.ending.acquire()  # It is never released: the first thread here ends the process.
        # Wrappers are so many that they would crowd out the frames that say where.
        wrappers = os.path.dirname(torch.__file__) + os.sep, wrap.__file__
        callers = [frame for frame in stack[:-1] if not any(path in frame for path in wrappers)]
        frames = "".join([*callers[-20:], *stack[-1:]])
        verdicts = [
            f"{cause}. The node of rank 0 ({self.hosts[0]}) does not answer: it is dead, or the "
            f"link to it is down.\nThis node's ranks were waiting at:\n{frames}"
        ]

        linger_s = 2 * POLL_SECONDS

        def agree_on_verdict() -> None:
            nonlocal linger_s
            with contextlib.suppress(RuntimeError):
                if self.store.add("failed", 0):
                    linger_s = ANSWER_SECONDS
                self.store.set(f"answer/{self.world.rank}", json.dumps([self._progress(), frames]))
                if self.store.add("alarm", 1) == 1:
                    self.store.set("verdict", f"{cause}. {self._blame()}")
                verdicts.append(self.store.get("verdict").decode())

        thread = threading.Thread(target=agree_on_verdict, daemon=True)
        thread.start()
        thread.join(2 * ANSWER_SECONDS)
        say_once(f"error: {verdicts[-1].rstrip()}", topic="watchdog")
        # Others still read the store, which may live in this process. And a rank that failed must
        # print its own error first, since torchrun ends all ranks when one exits.
        time.sleep(linger_s)
        os._exit(1)

    def _answers(self, ranks: range) -> Iterator[tuple[int, bytes]]:
        """Fetch those that are there. A request for each would outlast the others' patience."""
        keys, half = [f"answer/{rank}" for rank in ranks], len(ranks) // 2
        if self.store.check(keys):
            yield from zip(ranks, self.store.multi_get(keys), strict=True)
        elif half:
            yield from self._answers(ranks[:half])
            yield from self._answers(ranks[half:])

    def _blame(self) -> str:
        keys = [f"answer/{rank}" for rank in range(self.ranks)]
        deadline = time.monotonic() + ANSWER_SECONDS
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.1)
        progress, frames = {}, {}
        for rank, answer in self._answers(range(self.ranks)):
            progress[rank], frames[rank] = json.loads(answer)

        def named(ranks: list[int]) -> str:
            more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
            return ", ".join(f"rank {r} on {self.hosts[r]}" for r in ranks[:8]) + more

        if silent := [rank for rank in range(self.ranks) if rank not in progress]:
            return (
                f"No answer from {named(silent)}: dead, frozen or cut off.\n"
                f"Rank {self.world.rank} was waiting at:\n{frames[self.world.rank]}"
            )
        least = min(progress.values())
        behind = [rank for rank, count in progress.items() if count == least]
        if len(behind) == self.ranks:
            return (
                "All ranks are at the same point, so suspect a GPU, a link or the storage.\n"
                f"Rank 0 is at:\n{frames[0]}"
            )
        return f"Behind the others: {named(behind)}.\nRank {behind[0]} is at:\n{frames[behind[0]]}"
