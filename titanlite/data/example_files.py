"""Finds the files that hold examples, and tokenizes them once, into a folder of the cache."""

import array
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from titanlite.data.example_tokens import TOOLS, ExampleEncoder
from titanlite.data.examples import LENGTH, Examples
from titanlite.data.formats import ReadOptions
from titanlite.data.identity import digest
from titanlite.data.marks import UNCOUNTED
from titanlite.data.origins import INPUTS, write_inputs
from titanlite.data.readers import Skipped, has_fields, read_records
from titanlite.data.stream import Stream
from titanlite.data.token_files import TokenFile
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError
from titanlite.files import flush
from titanlite.locks import waiting_for

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
"""It is a part of each folder's name."""
TOKENS, SKIPPED, INDEX = "marked.u32", "skipped.npy", "index.npy"
DTYPE = np.dtype("<u4")
USUAL_FIELDS = (("messages",), ("prompt", "completion"))
SKIPS_SHOWN, SECONDS_BETWEEN_LINES = 5, 30

Fields = tuple[str, ...]


def find_fields(file: Path, options: ReadOptions) -> Fields:
    """Return the fields of the file's examples, or none if it has text, or neither."""
    if has_fields(file, options, [options.field]):
        return ()
    return next((fields for fields in USUAL_FIELDS if has_fields(file, options, fields)), ())


def entry_name(text_name: str, tokenizer: Tokenizer, fields: Fields) -> str:
    """`text_name` is that of the same files' entry if they were read as text."""
    chat = tokenizer.chat_template, tokenizer.named_tokens()
    return f"examples-{FORMAT_VERSION}-{digest(text_name, fields, chat)}"


def is_whole(folder: Path) -> bool:
    return all((folder / name).exists() for name in (TOKENS, SKIPPED, INPUTS, INDEX))


def open_examples(
    folder: Path,
    fetch: Callable[[], Sequence[Path]],
    encoder: ExampleEncoder,
    options: ReadOptions,
    vocab_size: int,
) -> Examples:
    """If the folder is not whole, first tokenize the files that `fetch` gives."""
    try:
        if not is_whole(folder):
            with waiting_for(folder.with_name(f".{folder.name}.lock")):
                if not is_whole(folder):
                    _write(fetch(), folder, encoder, options)
        index, skipped = (np.load(folder / name, allow_pickle=False) for name in (INDEX, SKIPPED))
    except OSError as error:
        raise UserError(
            f"cannot use {folder}: {error.strerror}. Set training.data_cache."
        ) from None
    except (ValueError, EOFError):
        raise UserError(f"{folder} is damaged. Delete it, and run again.") from None
    if skipped:
        log.warning("%d bad line(s) were skipped in making %s.", skipped, folder)
    file = TokenFile(folder / TOKENS, DTYPE, 0, int(index[:, LENGTH].sum()), "examples")
    return Examples(Stream([file.check_size().holding()], vocab_size), index, options.packs)


def _write(
    files: Sequence[Path], folder: Path, encoder: ExampleEncoder, options: ReadOptions
) -> None:
    """The index comes last, so a folder that has one is finished."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    index, tokens, skipped, shown = array.array("q"), 0, 0, time.monotonic()
    before: list[int] = []
    with (folder / TOKENS).open("wb") as out:
        for file in files:
            before.append(len(index) // 3)
            for ids in read_records(file, options, encoder.fields, [TOOLS], encoder.encode):
                if isinstance(ids, Skipped):
                    if (skipped := skipped + 1) <= SKIPS_SHOWN:
                        log.warning("Skipping %s.", ids.why)
                    continue
                if not len(ids):
                    continue
                index.extend((tokens, len(ids), int(np.argmin(ids & UNCOUNTED))))
                out.write(ids.astype(DTYPE).data)
                tokens += len(ids)
                if time.monotonic() - shown > SECONDS_BETWEEN_LINES:
                    shown = time.monotonic()
                    log.info(f"{len(index) // 3:,} examples so far, in {file}.")
    if not index:
        raise UserError(f"there is no example in {files[0]} ({skipped} lines skipped).")
    write_inputs(folder, files, np.diff([*before, len(index) // 3]).tolist())
    np.save(folder / SKIPPED, skipped)
    np.save(folder / "partial.npy", np.array(index).reshape(-1, 3))
    for name in (TOKENS, SKIPPED, "partial.npy"):
        flush(folder / name)
    os.replace(folder / "partial.npy", folder / INDEX)
