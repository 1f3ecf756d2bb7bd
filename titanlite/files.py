"""Writes files so that a crash leaves the old content or the new, and checksums them."""

import contextlib
import hashlib
import os
import resource
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "titanlite").expanduser()


def allow_all_open_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # An unlimited number may be refused.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def write_atomically(file: Path, text: str) -> None:
    write_together({file: text})


def write_together(texts: dict[Path, str]) -> None:
    """If the disk has no room for one of the files, all of them stay as they were."""
    targets = {file.parent.resolve() / file.name: text for file, text in texts.items()}
    temporaries = {file: file.with_name(f".{file.name}.{os.getpid()}") for file in targets}
    try:
        for file, temporary in temporaries.items():
            temporary.write_text(targets[file], encoding="utf-8")
            flush(temporary)
        for file, temporary in temporaries.items():
            temporary.replace(file)
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
