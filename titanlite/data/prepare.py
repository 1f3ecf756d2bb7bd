"""Text to token shards: on every core, resumable, and the same bytes for any worker count.

One thread reads and writes in order, and the others tokenize. Both tokenizer libraries release the
interpreter's lock while they work.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rich.console
import rich.status

from titanlite.config.load import read_json
from titanlite.data import manifest
from titanlite.data.formats import Kind, ReadOptions, identify, is_read_as_named
from titanlite.data.inputs import LOCK, MANIFEST, SHARD_SUFFIX
from titanlite.data.origins import write_inputs
from titanlite.data.pieces import Piece, pieces
from titanlite.data.readers import Skipped, read_documents
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError
from titanlite.files import write_atomically
from titanlite.locks import waiting_for

log = logging.getLogger(__name__)

SHARD_TOKENS = 2**27
BATCH_CHARS = 2**18
JOURNAL = "progress.json"
BY_CONTENT = "-by-content"
"""Added to a signature, it keeps out shards of the same files that were read by their names."""
COUNTS = ("documents", "tokens", "text_bytes", "skipped_lines")


class _Batch(NamedTuple):
    items: list[Piece | Skipped]
    files: list[int]
    """The index of each item's file."""
    resume_at: tuple[int, int]
    """The index of the file to go on with after this batch, and how many of its items are done."""


def signature(files: Sequence[Path], tokenizer: Tokenizer, options: ReadOptions) -> str:
    """Return a hash that changes whenever preparing these files could give other tokens."""
    settings = (manifest.VERSION, tokenizer.fingerprint, options.of_text)
    digest = hashlib.sha256(repr(settings).encode())
    for file in files:
        try:
            stat = file.stat()
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}. Check the path.") from None
        identity = (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(repr(identity).encode())
    return digest.hexdigest()[:24]


def prepare(
    files: Sequence[Path],
    out: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    workers: int | None = None,
    shard_tokens: int = SHARD_TOKENS,
    facts: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Write shards to `out`, or finish doing so, and return their manifest, which is written last.

    `facts` are further values for the manifest.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        # List the folder only once, since another process may write the journal at any moment.
        names = [name for name in os.listdir(out) if not name.startswith(".")]
        if names and JOURNAL not in names:
            raise UserError(f"{out} already holds other files. Choose an empty folder.")
        with waiting_for(out / LOCK):
            kinds = _identify_all(files, options)
            job = f"{signature(files, tokenizer, options)}/{shard_tokens}"
            if not all(map(is_read_as_named, files, kinds)):
                job += BY_CONTENT
            journal = _open_journal(out, job, len(files))
            if not (out / MANIFEST).exists():
                workers = workers or _cores()
                read_as = collections.Counter(kind.describe(options.field) for kind in kinds)
                _write_shards(files, out, tokenizer, options, workers, shard_tokens, journal)
                tokenizer.save(out / "tokenizer")
                if "file_tokens" in journal:  # It is absent if the first release began the folder.
                    write_inputs(out, files, journal["file_tokens"])
                contents = {key: journal[key] for key in (*COUNTS, "shards")}
                manifest.write(out, tokenizer, {"read_as": read_as} | (facts or {}) | contents)
    except OSError as error:
        raise UserError(
            f"cannot write to {out}: {error.strerror}. Once that is fixed, the same command continues."
        ) from None
    return manifest.read(out)


def _identify_all(files: Sequence[Path], options: ReadOptions) -> list[Kind]:
    """A file that is not text is refused now, and not hours later."""
    kinds = [identify(file, options) for file in files]
    for file, kind in zip(files, kinds, strict=True):
        if kind.format == "tokens":
            raise UserError(f"{file} is already tokens. Give it to training.dataset_path alone.")
    return kinds


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _open_journal(out: Path, job: str, files: int) -> dict[str, Any]:
    if (out / JOURNAL).exists():
        journal = read_json(out / JOURNAL)
        if journal.get("job") == job:
            return journal
        if (out / MANIFEST).exists():
            raise UserError(
                f"{out} holds shards of other files or settings. Choose another folder, or delete it."
            )
        if journal.get("shards"):
            log.warning("The inputs have changed since %s was begun, so it is begun again.", out)
        for stale in out.glob(f"shard-*{SHARD_SUFFIX}"):
            stale.unlink()
    journal = {"job": job, "resume_at": [0, 0], "shards": [], **dict.fromkeys(COUNTS, 0)}
    journal["file_tokens"] = [0] * files
    write_atomically(out / JOURNAL, json.dumps(journal))
    return journal


def _write_shards(
    files: Sequence[Path],
    out: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    workers: int,
    shard_tokens: int,
    journal: dict[str, Any],
) -> None:
    if journal["shards"]:
        log.info("Continuing after %d finished shard(s).", len(journal["shards"]))
    batches = _batches(files, tokenizer, options, *journal["resume_at"])
    with (
        _progress(len(files)) as show,
        contextlib.closing(_tokenized(batches, tokenizer, workers)) as results,
    ):
        # A shard ends with a batch, so a restart forms the same batches and writes the same bytes.
        for head in results:
            name = f"shard-{len(journal['shards']):05d}{SHARD_SUFFIX}"
            digest, count = hashlib.sha256(), 0
            with (out / name).open("wb") as shard:
                for batch, tokens, sizes in itertools.chain([head], results):
                    shard.write(tokens.data)
                    digest.update(tokens.data)
                    count += len(tokens)
                    _count(journal, batch, sizes)
                    show(journal)
                    if count >= shard_tokens:
                        break
                shard.flush()
                os.fsync(shard.fileno())
            journal["shards"].append({"file": name, "tokens": count, "sha256": digest.hexdigest()})
            write_atomically(out / JOURNAL, json.dumps(journal))
    if not journal["tokens"]:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        raise UserError(
            f"there is no text in {files[0]}{more} ({journal['skipped_lines']} lines skipped)."
        )


def _count(journal: dict[str, Any], batch: _Batch, sizes: list[int]) -> None:
    """`sizes` has the tokens of each item."""
    journal["tokens"] += sum(sizes)
    for file, size in zip(batch.files, sizes, strict=True) if "file_tokens" in journal else ():
        journal["file_tokens"][file] += size
    journal["resume_at"] = batch.resume_at
    for item in batch.items:
        if isinstance(item, Skipped):
            journal["skipped_lines"] += 1
            if journal["skipped_lines"] <= 5:
                log.warning("Skipping %s.", item.why)
        else:
            if item.last:
                journal["documents"] += 1
            text = item.text
            journal["text_bytes"] += len(text) if text.isascii() else len(text.encode())


def _batches(
    files: Sequence[Path], tokenizer: Tokenizer, options: ReadOptions, first_file: int, done: int
) -> Iterator[_Batch]:
    items: list[Piece | Skipped] = []
    owners: list[int] = []
    size = 0
    for index in range(first_file, len(files)):
        stream = enumerate(pieces(read_documents(files[index], options), tokenizer), 1)
        for number, item in itertools.islice(stream, done if index == first_file else 0, None):
            items.append(item)
            owners.append(index)
            size += 16 + (len(item.text) if isinstance(item, Piece) else 0)
            if size >= BATCH_CHARS:
                yield _Batch(items, owners, (index, number))
                items, owners, size = [], [], 0
    if items:
        yield _Batch(items, owners, (len(files), 0))


def _tokenized(batches: Iterator[_Batch], tokenizer: Tokenizer, workers: int) -> Any:
    """Yield each batch with its tokens and its items' sizes, in order, with a bounded number under way."""
    dtype = manifest.dtype_for(tokenizer.vocab_size)
    opening, closing = np.array(tokenizer.opening, dtype), np.array([tokenizer.eos], dtype)

    def encode(batch: _Batch) -> tuple[_Batch, np.ndarray, list[int]]:
        texts = [item.text for item in batch.items if isinstance(item, Piece)]
        encoded, nothing = iter(tokenizer.encode_batch(texts)), np.empty(0, dtype)
        parts, sizes = [nothing], []
        for item in batch.items:
            own = []
            if isinstance(item, Piece):
                own = [opening] * item.first + [next(encoded)] + [closing] * item.last
            parts += own
            sizes.append(sum(map(len, own)))
        return batch, np.concatenate(parts, dtype=dtype, casting="unsafe"), sizes

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The workers are the parallelism.
    running: collections.deque[Future[Any]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in batches:
            running.append(pool.submit(encode, batch))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextlib.contextmanager
def _progress(files: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Show progress as a live line on a terminal, and otherwise as a log line every half minute."""
    status = rich.status.Status("Tokenizing", console=rich.console.Console(stderr=True))
    live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    start = shown = time.monotonic()

    def show(journal: dict[str, Any]) -> None:
        nonlocal shown
        now = time.monotonic()
        text = (
            f"Tokenizing file {min(journal['resume_at'][0] + 1, files):,} of {files:,}: "
            f"{journal['text_bytes'] / 1e6:,.0f} MB, {journal['tokens']:,} tokens, {now - start:.0f} s"
        )
        if live:
            status.update(text)
        elif now - shown > 30:
            shown = now
            log.info(text)

    with status if live else contextlib.nullcontext():
        yield show
