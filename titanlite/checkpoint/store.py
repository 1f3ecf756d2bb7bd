"""A run's folder of checkpoints. One appears under its name only when it is whole."""

import errno
import itertools
import json
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from titanlite.checkpoint.shard_writer import ShardWriter
from titanlite.config.load import read_json
from titanlite.errors import RunFailure, UserError, gist
from titanlite.files import flush, sha256
from titanlite.parallel.objects import gather_all

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE = "state.json"
CHECKSUMS = "checksums.json"
KEPT = "kept_for_good"


def saved_steps(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def is_ours(checkpoint: Path) -> bool:
    return any((checkpoint / name).exists() for name in (STATE, CHECKSUMS))


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = read_json(checkpoint / STATE)
    if state.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {state.get('format_version')}, and this titanlite "
            f"reads {FORMAT_VERSION}. Upgrade it."
        )
    return state


def damage(checkpoint: Path, share: slice = slice(None)) -> list[str]:
    """List what is wrong with the checkpoint's files, or with the slice `share` of them."""
    try:
        expected = sorted(read_json(checkpoint / CHECKSUMS).items())
    except UserError:
        return [f"{CHECKSUMS} is missing or unreadable"]
    problems = [] if STATE in dict(expected) else [f"{CHECKSUMS} is incomplete"]
    for name, checksum in expected[share]:
        try:
            if sha256(checkpoint / name) != checksum:
                problems.append(f"{name} does not match its checksum")
        except (OSError, ValueError) as error:
            problem = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
            problems.append(f"{name} is {problem}")
    return problems


def newest_whole(
    folder: Path, steps: list[int], check: Callable[[Path], list[str]] = damage
) -> Path:
    """Return the newest checkpoint of `steps` that passes `check`, and warn of any later ones."""
    damaged: list[str] = []
    for step in reversed(steps):
        checkpoint = folder / f"step-{step}"
        if not (problems := check(checkpoint)):
            for line in damaged:
                log.warning("%s It is kept, and passed over for %s.", line, checkpoint.name)
            return checkpoint
        damaged.append(f"{checkpoint} is damaged: {'; '.join(problems[:3])}.")
    advice = "No whole checkpoint is left. Restore one, or start afresh in another job.dump_folder."
    raise UserError("\n".join([*damaged, advice]))


def set_aside(checkpoint: Path, why: str) -> Path:
    names = (checkpoint.with_name(f"{checkpoint.name}.{why}{n or ''}") for n in itertools.count())
    return checkpoint.rename(next(name for name in names if not name.exists()))


def save(
    target: Path, tensors: dict[str, Tensor], files: dict[str, str], writer: ShardWriter
) -> None:
    """Write a checkpoint. Every rank calls this, and all of them fail if one does."""
    partial = target.with_name(f".{target.name}.partial")
    group, rank = writer.group, writer.group.rank()

    def together(action: Callable[[], Any], first_only: bool = False) -> list[Any]:
        """Run `action` and gather each rank's result. If it fails on one rank, all of them raise."""
        try:
            result = action() if rank == 0 or not first_only else None
        except OSError as error:
            result = error
        except Exception as error:  # The other ranks must hear of it, or they would wait forever.
            result = OSError(0, gist(error))
        results = gather_all(result, group)
        if errors := [each for each in results if isinstance(each, OSError)]:
            message = _cannot_save(target, errors[0])
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            dist.barrier(group)
            raise RunFailure(message)
        return results

    def begin() -> None:
        for leftover in target.parent.glob(".step-*.partial"):
            shutil.rmtree(leftover)
        for name, text in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_text(text, encoding="utf-8")
            flush(partial / name)
            flush((partial / name).parent)

    def check_visible() -> None:
        partial.mkdir(exist_ok=True)  # A network file system may have cached that it is absent.
        if not (partial / STATE).exists():
            raise OSError(
                0, f"rank {rank} cannot see it, and it must be on storage that all nodes share"
            )

    def commit(checksums_by_rank: list[dict[str, str]]) -> None:
        checksums = {name: value for part in checksums_by_rank for name, value in part.items()}
        checksums |= {name: sha256(partial / name) for name in files} | writer.write_index(partial)
        (partial / CHECKSUMS).write_text(json.dumps(checksums, indent=1))
        flush(partial / CHECKSUMS)
        flush(partial)
        partial.rename(target)
        flush(target.parent)

    together(begin, first_only=True)
    together(check_visible)
    writer.prepare(tensors)
    checksums_by_rank = together(lambda: writer.write_shards(tensors, partial))
    writer.update_index()
    together(lambda: commit(checksums_by_rank), first_only=True)


def _cannot_save(target: Path, error: OSError) -> str:
    reason, remedy = error.strerror, "Check checkpoint.folder"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        free = shutil.disk_usage(next(p for p in target.absolute().parents if p.exists())).free
        reason = f"{reason} (its disk has {free / 2**30:.1f} GiB free)"
        remedy = "Free some space, and lower checkpoint.keep_latest_k to need less"
    return (
        f"cannot save {target}: {reason}.\n"
        f"Earlier checkpoints are untouched. {remedy}. Then run the same command."
    )


def _is_of_run(checkpoint: Path, run_id: str) -> bool:
    """The first release's checkpoints name no run. They are of the one that has resumed them."""
    try:
        return read_json(checkpoint / STATE).get("run", {}).get("id", run_id) == run_id
    except UserError:
        return is_ours(checkpoint)


def _was_saved_for_good(checkpoint: Path) -> bool:
    try:
        return bool(read_json(checkpoint / STATE).get(KEPT))
    except UserError:
        return False


def purge(folder: Path, keep: int, run_id: str, is_kept: Callable[[int], bool]) -> None:
    """Delete all but the run's newest `keep`, and those that are kept for good, now or when saved.

    Each is renamed first, so a kill leaves no half.
    """
    saved = {step: folder / f"step-{step}" for step in saved_steps(folder)}
    steps = [step for step in saved if _is_of_run(saved[step], run_id)][:-keep]
    old = [saved[step] for step in steps if not (is_kept(step) or _was_saved_for_good(saved[step]))]
    for checkpoint in (*folder.glob(".step-*.purged"), *old):
        try:
            if checkpoint.is_symlink():
                checkpoint.unlink()
            else:
                shutil.rmtree(checkpoint.rename(folder / f".{checkpoint.stem.lstrip('.')}.purged"))
        except OSError as error:  # The new checkpoint is safe, so this is no reason to stop.
            log.warning("Cannot delete %s: %s.", checkpoint, error.strerror)
