"""The frozen weights that a LoRA run's adapters need: where they may be now, and a copy of them."""

import logging
import os
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path

from titanlite.checkpoint import store
from titanlite.checkpoint.weights import Checkpoint
from titanlite.config.load import read_text

log = logging.getLogger(__name__)

KEPT = "base"


def places(adapters: Checkpoint, named: str | None) -> Iterator[str]:
    """Yield where to look for the base. If the user has named a new place, look only there."""
    record = adapters.state["lora"]
    settings = tomllib.loads(read_text(adapters.path / "config.toml"))["checkpoint"]
    configured = settings.get("initial_load_path")
    step = Path(record["base"]).name
    if named not in (None, configured):
        yield from _with_step(str(named), step)
        return
    yield str(adapters.path.parent / KEPT)
    yield record["base"]
    if "base_relative" in record:
        yield str(adapters.path.resolve().parent / record["base_relative"])
    if configured:
        yield from _with_step(configured, step)


def _with_step(name: str, step: str) -> list[str]:
    """A run that has gone on since may still have the step that was adapted."""
    folder = Path(name).expanduser()
    found = [*folder.glob(f"{step}/{store.STATE}"), *folder.glob(f"*/{step}/{store.STATE}")]
    return [*(str(state.parent) for state in found), name]


def _checksums(checkpoint: Path) -> bytes | None:
    file = checkpoint / store.CHECKSUMS
    return file.read_bytes() if file.exists() else None


def keep(base: Path, folder: Path) -> None:
    """Link a checkpoint's files into `folder`, since its own run deletes it in time."""
    target, partial = folder / KEPT, folder / f".{KEPT}.partial"
    if not store.is_ours(base):
        return
    if target.exists():
        if _checksums(target) == _checksums(base):
            return
        store.set_aside(target, "superseded")  # A launch on another base left it.
    shutil.rmtree(partial, ignore_errors=True)
    try:
        shutil.copytree(base, partial, copy_function=os.link)
        partial.rename(target)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)
        log.warning(
            "%s cannot be linked into %s, and the adapters are useless without it. If its run goes "
            "on, checkpoint.keep_latest_k will delete it, so copy it first.",
            base,
            folder,
        )
