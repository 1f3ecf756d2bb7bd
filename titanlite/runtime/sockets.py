"""Keeps a job of many ranks within the limit on open files, which counts sockets."""

import os
import resource

from titanlite.errors import UserError

# The job's store has up to three clients on each rank. Only the process that serves it needs these.
SOCKETS_PER_RANK = 3
OTHER_FILES = 256


def make_room_for(ranks: int) -> None:
    """Raise the limit on open files, for child processes too. Call this before any group exists."""
    # Otherwise each gloo group connects every rank to every other as it is made.
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = SOCKETS_PER_RANK * ranks + OTHER_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"{ranks} ranks need up to {needed} open files in one process, and `ulimit -Hn` is "
            f"{hard}. Raise that limit on every node."
        )
    # The factor leaves room for NCCL's sockets and the corpus's files.
    wanted = 4 * needed if hard == resource.RLIM_INFINITY else min(4 * needed, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
