"""The accidents, and what a seed makes of them."""

import random
import re
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, Signals
from typing import Literal, NamedTuple

WRITE = "write "
"""In a rank's list of calls, this and a path stand for a write."""
FOR_GOOD = 10**9


class Kind(NamedTuple):
    name: str
    signal: Signals | None = None
    victim: Literal["one rank", "the launcher", "every process"] = "the launcher"
    output: Literal["pipe", "terminal", "file"] = "pipe"
    loses_output: bool = False
    full: str | None = None
    """A pattern for the paths that cannot be written."""
    limits_size: bool = False
    deletes_cache: bool = False
    may_fail: bool = False
    """Whether the launch may end with an error, since it cannot begin or save without the file."""


SIGNALS = [
    Kind(f"{number.name} to {victim}", number, victim)
    for number in (SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU)
    for victim in ("one rank", "the launcher", "every process")
]
OUTPUTS = [
    Kind("a closed pipe", loses_output=True),
    Kind("Ctrl-C on a pipe", SIGINT, loses_output=True),
    Kind("a closed terminal", SIGHUP, output="terminal", loses_output=True),
    Kind("a terminal that closes behind a job", output="terminal", loses_output=True),
    Kind("a full disk for the log", output="file", loses_output=True),
]
DISKS = [
    Kind("a full disk for metrics.jsonl", full=r"run/metrics\.jsonl"),
    Kind("a full disk for gradients.jsonl", full=r"run/gradients\.jsonl"),
    Kind("a full disk for TensorBoard", full=r"run/tb"),
    Kind("a full disk for run.json", full=r"run/\.?run\.json", may_fail=True),
    Kind("a full disk for config.toml", full=r"run/\.?config\.toml", may_fail=True),
    Kind("a full disk for job.save_config_file", full=r"run/\.?saved\.json", may_fail=True),
    Kind("a full disk for the token cache", full=r"cache", may_fail=True),
    Kind("a full disk for checkpoints", full=r"run/checkpoint/.step-\d+\.", may_fail=True),
    Kind("a full disk for rank 0's tensors", full=r".*/__0_0\.distcp", may_fail=True),
    Kind("a full disk for rank 1's tensors", full=r".*/__1_0\.distcp", may_fail=True),
    Kind("a full disk for a checkpoint's index", full=r".*/\.metadata", may_fail=True),
    Kind("a full disk for a checkpoint's checksums", full=r".*/checksums\.json", may_fail=True),
    Kind("a full disk for the export", full=r"run/checkpoint/.*-hf", may_fail=True),
    Kind("a full disk for everything", full=r"run|cache", may_fail=True),
    Kind("a limit on the size of files", limits_size=True, may_fail=True),
]
KINDS = [*SIGNALS, *OUTPUTS, *DISKS, *[Kind("a deleted cache", deletes_cache=True)] * 2]


class Accident(NamedTuple):
    kind: Kind
    rank: int
    phase: str
    function: str
    call: int
    """It happens when `rank` enters `function` for this time, counted from 1."""
    failures: int
    """How many writes fail before the disk has room again."""
    size_limit: int

    def __str__(self) -> str:
        moment = f"call {self.call} of {self.function} on rank {self.rank}"
        return f"{self.kind.name} in {self.phase}, at {moment}"


def draw_accident(seed: int, calls_by_rank: list[list[str]]) -> Accident:
    """The kinds take turns. The moment is drawn from the calls that an unbroken run made."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    ends = {rank: _last_chance(kind, calls) for rank, calls in enumerate(calls_by_rank)}
    rank = draw.choice([rank for rank, end in ends.items() if end])
    calls = calls_by_rank[rank]
    steps = [n for n, call in enumerate(calls) if call == "step.train_step"]
    last_save = max(n for n, call in enumerate(calls) if call == "checkpointer.Checkpointer.save")
    phases = [
        ("start-up", range(steps[0])),
        *[("the steps", range(steps[0], last_save))] * 2,
        ("the ending", range(last_save, len(calls))),
    ]
    phase, places = draw.choice([each for each in phases if each[1].start < ends[rank]])
    moments = [n for n in places if n < ends[rank] and not calls[n].startswith(WRITE)]
    # A function that is called once is as likely as one that is called all the time.
    function = draw.choice(sorted({calls[n] for n in moments}))
    moment = draw.choice([n for n in moments if calls[n] == function])
    call = calls[: moment + 1].count(function)
    failures, size_limit = draw.choice([2, FOR_GOOD, FOR_GOOD]), draw.choice([0, 2000, 50_000])
    return Accident(kind, rank, phase, function, call, failures, size_limit)


def _last_chance(kind: Kind, calls: list[str]) -> int:
    """A disk must fill before the last write to it."""
    if kind.full is None:
        return len(calls)
    writes = [n for n, call in enumerate(calls) if re.match(f"{WRITE}({kind.full})", call)]
    return max(writes, default=0)
