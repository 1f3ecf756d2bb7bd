"""Finds races between streams in a trace, as a card could meet them in any order of execution.

Each stream has a vector clock: how much of every stream's work is known to have finished before its
own next kernel starts. Events and the host's waits pass that knowledge on. Two accesses to the same
bytes are a race if one of them writes and the later one's stream does not know of the earlier.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

HOST = "host"
"""Stands for the stream of what the CPU does to pinned memory."""

Clock = dict[str, int]
"""For each stream, how many of its accesses have finished."""


class Access(NamedTuple):
    stream: str
    writes: bool
    start: int
    stop: int
    who: str

    def __str__(self) -> str:
        places = {HOST: "the host", "0": "the default stream"}
        return f"{self.who} on {places.get(self.stream, f'stream {self.stream}')}"


class Block(NamedTuple):
    stream: str
    """The allocator will reuse it for this stream's next kernels."""
    collectives: list[Access]


def _join(clock: Clock, other: Clock) -> None:
    for stream, count in other.items():
        clock[stream] = max(clock.get(stream, 0), count)


class _Checker:
    def __init__(self) -> None:
        self.accesses: dict[str, list[Access]] = defaultdict(list)
        self.clocks: dict[str, Clock] = defaultdict(dict)
        self.events: dict[str, Clock] = defaultdict(dict)
        self.blocks: dict[int, Block] = {}
        """The allocator's live blocks, by address."""
        self.addresses: list[int] = []
        """Their addresses, in order."""
        self.freed_in_use: list[Access] = []
        """Collectives that use the block that was just freed."""
        self.faults: dict[str, None] = {}

    def clock(self, stream: str) -> Clock:
        """Whatever the host has waited for is over before anything that it launches afterwards."""
        _join(self.clocks[stream], self.clocks[HOST])
        return self.clocks[stream]

    def unfinished(self, stream: str) -> Iterator[Access]:
        """The accesses of other streams that may still run beside this stream's next kernel."""
        clock = self.clock(stream)
        for other, accesses in self.accesses.items():
            yield from accesses[clock.get(other, 0) :]

    def access(self, new: Access) -> None:
        if new.start == new.stop:  # An empty send may point just past its buffer, at the next one.
            return
        for old in self.unfinished(new.stream):
            if (new.writes or old.writes) and new.start < old.stop and old.start < new.stop:
                does, did = ("writes" if each.writes else "reads" for each in (new, old))
                self.faults[f"{new} {does} a buffer that {old} {did}, and did not wait"] = None
        below = bisect.bisect_right(self.addresses, new.start)
        if new.who.startswith("nccl:") and below:
            self.blocks[self.addresses[below - 1]].collectives.append(new)
        self.accesses[new.stream].append(new)
        self.clocks[new.stream][new.stream] = len(self.accesses[new.stream])

    def free(self, address: int) -> None:
        if (block := self.blocks.pop(address, None)) is None:
            return
        del self.addresses[bisect.bisect_left(self.addresses, address)]
        if block.collectives:
            running = {id(access) for access in self.unfinished(block.stream)}
            self.freed_in_use = [each for each in block.collectives if id(each) in running]

    def settle_free(self, words: list[str]) -> None:
        """After `record_stream`, the allocator records an event on that stream as it frees."""
        if words[:1] == ["record"]:
            self.freed_in_use = [each for each in self.freed_in_use if each.stream != words[2]]
        elif words[:1] != ["done"]:  # Those come from other threads too.
            for access in self.freed_in_use:
                self.faults[f"a buffer is freed while {access} still uses it"] = None
            self.freed_in_use = []

    def follow(self, words: list[str]) -> None:
        self.settle_free(words)
        match words:
            case ["read" | "write" as kind, stream, start, size, who]:
                self.access(
                    Access(stream, kind == "write", int(start), int(start) + int(size), who)
                )
            case ["record", event, stream]:
                self.events[event] = dict(self.clock(stream))
            case ["await", event, stream]:
                _join(self.clocks[stream], self.events[event])
            case ["done", event] | ["sync", "event", event]:
                _join(self.clocks[HOST], self.events[event])
            case ["sync", "stream", stream]:
                _join(self.clocks[HOST], self.clocks[stream])
            case ["sync", *_]:
                self.clocks[HOST] = {stream: len(all_) for stream, all_ in self.accesses.items()}
            case ["allocate", address, stream]:
                self.blocks[int(address)] = Block(stream, [])
                bisect.insort(self.addresses, int(address))
            case ["free", address]:
                self.free(int(address))


def check(lines: Iterable[str]) -> list[str]:
    """Describe each kind of fault once, in the order in which they first occur."""
    checker = _Checker()
    for line in lines:
        checker.follow(line.split())
    checker.settle_free([])
    return list(checker.faults)
