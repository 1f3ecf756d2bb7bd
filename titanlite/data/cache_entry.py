"""A folder of shards in the cache. Anyone may delete it, or a part of it, at any moment."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from titanlite.data import manifest
from titanlite.data.formats import ReadOptions
from titanlite.data.inputs import MANIFEST
from titanlite.data.prepare import JOURNAL, prepare
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError

log = logging.getLogger(__name__)

Shards = TypeVar("Shards")


def open_entry(
    folder: Path,
    fetch: Callable[[], Sequence[Path]],
    tokenizer: Tokenizer,
    options: ReadOptions,
    read: Callable[[list[Path]], Shards],
) -> Shards:
    """Read the folder. If it is unfinished or has lost files, first tokenize what `fetch` gives."""
    texts = () if (folder / MANIFEST).exists() else fetch()
    try:
        if texts:
            prepare(texts, folder, tokenizer, options)
        return read([folder])
    except (UserError, FileNotFoundError):
        if not _has_lost_files(folder):
            raise
    shutil.rmtree(folder, ignore_errors=True)
    prepare(fetch(), folder, tokenizer, options)
    log.warning("Files of %s were missing, so it was made again.", folder)
    return read([folder])


def _has_lost_files(folder: Path) -> bool:
    if not (folder / MANIFEST).exists():
        return not (folder / JOURNAL).exists()
    return not all((folder / shard["file"]).exists() for shard in manifest.read(folder)["shards"])
