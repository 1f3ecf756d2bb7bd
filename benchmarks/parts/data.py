"""Measures `prepare`, the loader, and a start far into a corpus. docs/data.md has the figures.

It downloads GPT-2's tokenizer.
"""

import argparse
import base64
import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.arguments import positive
from benchmarks.processes import peak_rss
from titanlite.config.schema import Config, Training
from titanlite.data import manifest
from titanlite.data.corpus import Corpus
from titanlite.data.formats import ReadOptions
from titanlite.data.prepare import SHARD_TOKENS, prepare
from titanlite.data.sources import Opener
from titanlite.data.timeline import Position, Stretch
from titanlite.data.tokenizer import HuggingFace, Tiktoken, Tokenizer, load_tokenizer

GPT2 = "openai-community/gpt2"
SEQ_LEN, ROWS = 4096, 8
DOCUMENT_CHARS = 4000
CORES = len(os.sched_getaffinity(0))


def write_corpus(file: Path, megabytes: int) -> list[str]:
    """Write Python's standard library as JSONL, repeated to the size asked for."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    cuts = itertools.cycle(range(0, len(text), DOCUMENT_CHARS))
    count = megabytes * 10**6 // DOCUMENT_CHARS
    documents = [text[at : at + DOCUMENT_CHARS] for at in itertools.islice(cuts, count)]
    with file.open("w") as stream:
        stream.writelines(json.dumps({"text": document}) + "\n" for document in documents)
    return documents


def as_tiktoken(gpt2: HuggingFace, file: Path) -> Tokenizer:
    """Write GPT-2's vocabulary as a tiktoken model file, and load that."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [n for n in range(256) if n not in visible]
    byte = {chr(n): n for n in visible} | {chr(256 + i): n for i, n in enumerate(hidden)}
    ranks = {bytes(map(byte.__getitem__, t)): i for t, i in gpt2.inner.get_vocab().items()}
    file.write_text("".join(f"{base64.b64encode(t).decode()} {i}\n" for t, i in ranks.items()))
    file.with_name("tokenizer_config.json").write_text('{"pat_str": "llama3"}')
    return load_tokenizer(str(file))


def time_bare(tokenizer: Tokenizer, documents: list[str]) -> float:
    """Time the library's fastest batch call, on text that is already in memory."""
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    start = time.perf_counter()
    for at in range(0, len(documents), 1000):
        batch = documents[at : at + 1000]
        if isinstance(tokenizer, Tiktoken):
            tokenizer.encoding.encode_ordinary_batch(batch, num_threads=CORES)
        elif isinstance(tokenizer, HuggingFace):
            tokenizer.inner.encode_batch_fast(batch, add_special_tokens=False)
    del os.environ["TOKENIZERS_PARALLELISM"]
    return time.perf_counter() - start


def time_prepare(tokenizer: Tokenizer, file: Path) -> float:
    out = file.with_suffix("")
    shutil.rmtree(out, ignore_errors=True)
    start = time.perf_counter()
    prepare([file], out, tokenizer, ReadOptions())
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def cost_of_prepare(tokenizer: Path, file: Path) -> tuple[float, float]:
    return time_prepare(load_tokenizer(str(tokenizer)), file), peak_rss() / 2**20


def open_corpus(folder: Path, tokenizer: Tokenizer, rows: int) -> Corpus:
    config = Config(training=Training(dataset_path=str(folder), seq_len=SEQ_LEN))
    corpus = Corpus(config, Opener(tokenizer, tokenizer.vocab_size))
    corpus.follow([Stretch(Position(), ROWS, SEQ_LEN, (1,))], [0], rows)
    return corpus


def loader_rate(folder: Path, tokenizer: Tokenizer, masked: bool, steps: int = 500) -> float:
    # This imports PyTorch, which must stay out of the processes whose memory is measured.
    from titanlite.data.loader import Batch, prefetched, to_microbatch

    corpus = open_corpus(folder, tokenizer, steps * ROWS)

    def read(step: int) -> Batch:
        rows = corpus.rows(np.arange(step * ROWS, (step + 1) * ROWS))
        return Batch([to_microbatch(rows, tokenizer.eos if masked else None)], ROWS, ROWS * SEQ_LEN)

    start = time.perf_counter()
    with prefetched(read, range(steps), pin=False) as batches:
        return sum(batch.tokens for batch in batches) / (time.perf_counter() - start)


def write_sparse(folder: Path, tokens: int) -> None:
    folder.mkdir()
    shards = []
    for number, start in enumerate(range(0, tokens, SHARD_TOKENS)):
        name, count = f"shard-{number:05d}.tokens", min(SHARD_TOKENS, tokens - start)
        with (folder / name).open("wb") as shard:
            shard.truncate(2 * count)
        shards.append({"file": name, "tokens": count, "sha256": "0" * 64})
    manifest.write(folder, load_tokenizer("bytes"), {"tokens": tokens, "shards": shards})


def cost_of_start(folder: Path, row: int) -> tuple[float, float]:
    """Return the seconds from opening the manifest to holding the first batch, and the peak MiB."""
    start = time.perf_counter()
    open_corpus(folder, load_tokenizer("bytes"), row + ROWS).rows(np.arange(row, row + ROWS))
    return time.perf_counter() - start, peak_rss() / 2**20


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def measure(work: Path, megabytes: int, rounds: int) -> None:
    gpt2 = load_tokenizer(GPT2)
    assert isinstance(gpt2, HuggingFace)
    model, small, large = work / "tokenizer.model", work / "small.jsonl", work / "large.jsonl"
    tiktoken = as_tiktoken(gpt2, model)
    documents = write_corpus(small, megabytes)
    print(f"{CORES} cores. Medians of {rounds} interleaved rounds, with their ranges.")
    for name, tokenizer in ("tokenizers", gpt2), ("tiktoken", tiktoken):
        pairs = [
            (time_bare(tokenizer, documents), time_prepare(tokenizer, small)) for _ in range(rounds)
        ]
        speed = spread([megabytes / ours for _, ours in pairs], ".1f")
        share = spread([bare / ours for bare, ours in pairs], ".0%")
        print(f"prepare, {name}: {speed} MB/s, {share} of the bare library")

    write_corpus(large, 10 * megabytes)
    for size, file in (megabytes, small), (10 * megabytes, large):
        seconds, peak = in_new_process(cost_of_prepare, model, file)
        print(f"prepare, tiktoken, {size} MB, once: {seconds:.2f} s, {peak:.0f} MiB")

    for masked in False, True:
        rates = [loader_rate(work / "large", tiktoken, masked) / 1e6 for _ in range(rounds)]
        print(f"loader, {masked=}: {spread(rates, '.0f')} million tokens/s")

    write_sparse(work / "sparse", 10**12)
    starts = [
        [in_new_process(cost_of_start, work / "sparse", row) for row in (0, 10**9)]
        for _ in range(rounds)
    ]
    for row, costs in zip((0, 10**9), zip(*starts, strict=True), strict=True):
        times, peaks = map(list, zip(*costs, strict=True))
        print(f"start at row {row:,}: {spread(times, '.2f')} s, {spread(peaks, '.0f')} MiB")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add = parser.add_argument
    add("--megabytes", type=positive, default=16, help="of text in the small corpus (default: 16)")
    add("--rounds", type=positive, default=5, help="default: 5")
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), args.megabytes, args.rounds)
    return 0
