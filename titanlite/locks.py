"""Locks against other processes, also on file systems that have no `flock`."""

import contextlib
import errno
import fcntl
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

log = logging.getLogger(__name__)

PATIENCE_S = 3
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def lock_at(file: Path) -> filelock.BaseFileLock:
    """Return a lock that dies with its process if it can. If not, it is held while a file exists."""
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=f"{file.name}.") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            # `flock` leaves its file behind, and the folder may have come from a disk that has it.
            return filelock.SoftFileLock(f"{file}.held", timeout=PATIENCE_S)
    return filelock.FileLock(file, timeout=PATIENCE_S)


def if_stale(lock: filelock.BaseFileLock) -> str:
    """Return a sentence to add to a message about a lock that is held."""
    if not isinstance(lock, filelock.SoftFileLock):
        return ""
    return f" If it has died, this file system has kept its lock: delete {lock.lock_file}."


@contextlib.contextmanager
def waiting_for(file: Path) -> Iterator[None]:
    """Hold the lock, however long another process has it first."""
    lock = lock_at(file)
    try:
        lock.acquire()
    except filelock.Timeout:
        log.warning("Waiting for another job that writes to %s.%s", file.parent, if_stale(lock))
        lock.acquire(timeout=-1)
    try:
        yield
    finally:
        lock.release()
