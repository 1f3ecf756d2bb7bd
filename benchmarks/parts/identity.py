"""Measures what knowing a large corpus costs a run, on sparse token files of 1 GB each.

A first run starts on them, and is stopped while they are being hashed. The hashing is then finished
alone, and the run is resumed. The times leave out importing PyTorch.
"""

import argparse
import logging
import shutil
import tempfile
import time
from pathlib import Path

import titanlite
from benchmarks.arguments import positive
from titanlite.checkpoint import store
from titanlite.config.schema import Config
from titanlite.data import identity
from titanlite.data.corpus import Corpus
from titanlite.data.formats import ReadOptions
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.train.data_hashes import changed_sources

FILE_BYTES = 10**9


def write_sparse(folder: Path, files: int, size: int) -> Path:
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number:05d}.bin").open("wb") as file:
            file.truncate(size)
    return folder


def job(tokens: Path, steps: int) -> Config:
    flags = [f"--training.dataset_path={tokens}", f"--training.data_cache={tokens}-cache"]
    flags += [f"--job.dump_folder={tokens}-run", f"--training.steps={steps}"]
    return titanlite.load_config(None, [*flags, "--training.seq_len=32", "--validation.no-enable"])


def seconds_to_step(config: Config) -> float:
    """Return how long the run takes to log its first step."""
    logged: list[float] = []

    def note(record: logging.LogRecord) -> bool:
        if "grad_norm" in record.getMessage():
            logged.append(record.created)
        return False

    handler, start = logging.Handler(), time.time()
    handler.addFilter(note)
    logging.getLogger("titanlite.metrics").addHandler(handler)
    titanlite.run(config)
    logging.getLogger("titanlite.metrics").removeHandler(handler)
    return logged[0] - start


def measure(work: Path, files: int) -> None:
    warm, small = (write_sparse(work / name, 1, 10**5) for name in ("warm", "small"))
    large = write_sparse(work / "large", files, FILE_BYTES)
    seconds_to_step(job(warm, 1))
    lines = [
        f"to step 1: {seconds_to_step(job(large, 1)):.2f} s, "
        f"and {seconds_to_step(job(small, 1)):.2f} s on 100 kB"
    ]

    opener = Opener(load_tokenizer("bytes"), 2**16, f"{large}-cache")
    token_hash = opener.open("", str(large), ReadOptions()).hash
    assert token_hash is not None
    left, start = len(token_hash.stream) - token_hash.hashed.tokens, time.process_time()
    token_hash.advance(len(token_hash.stream))
    lines.append(
        f"hashing the other {2 * left / 1e9:,.0f} GB: {time.process_time() - start:.0f} CPU s"
    )

    titanlite.run(job(large, 2))
    titanlite.run(job(small, 2))
    shutil.rmtree(f"{large}-cache")
    lines.append(
        f"to a resume's first step: {seconds_to_step(job(large, 3)):.2f} s, "
        f"and {seconds_to_step(job(small, 3)):.2f} s on 100 kB"
    )

    state = store.read_state(Path(f"{large}-run", "checkpoint", "step-3"))
    corpus = Corpus(job(large, 3), opener)
    start = time.perf_counter()
    identity.TokenHash(token_hash.stream, identity.fingerprint(token_hash.stream), work)
    assert not changed_sources(state, corpus, [0])
    lines.append(f"of which the corpus's identity: {time.perf_counter() - start:.3f} s")
    print(f"On {files:,} GB:", *lines, sep="\n  ")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--gigabytes", type=positive, default=1000, help="default: 1000")
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), args.gigabytes)
    return 0
