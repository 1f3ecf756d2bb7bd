"""Small corpora, and what the byte tokenizer should make of them."""

import bz2
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from titanlite.cli import main
from titanlite.data.corpus import Corpus
from titanlite.data.formats import ReadOptions
from titanlite.data.sources import Opener
from titanlite.data.timeline import Position, Stretch
from titanlite.data.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")
EOS = 256
TEXTS = [
    "Crème brûlée, naïve cafe\u0301.\nIt's 1234567 words long.\n",
    "日本語のテキストと中文。한국어\n",
    "🙂 👩\u200d👩\u200d👧 🇳🇴\n",
    'def f(x):\n\n\treturn {"a": x ** 2}  # <|endoftext|>\n',
]


def byte_ids(texts):
    return [token for text in texts for token in (*text.encode(), EOS)]


def jsonl(texts, field="text"):
    lines = (json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts)
    return "".join(lines).encode()


def parquet(texts, field="text"):
    sink = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), field: texts}), sink, row_group_size=3)
    return sink.getvalue()


def write(file, data):
    """Compress as the file's name says."""
    packers = {
        ".xz": lzma.compress,
        ".bz2": bz2.compress,
        ".gz": gzip.compress,
        ".zst": lambda raw: pa.compress(raw, "zstd", asbytes=True),
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(packers.get(file.suffix.lower(), bytes)(data))
    return file


def run_prepare(source, out, *more):
    return main(["prepare", str(source), f"--out={out}", *more])


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def shard_ids(folder):
    """Read shards as docs/data.md describes them."""
    found = manifest_of(folder)
    shards = [np.fromfile(folder / shard["file"], found["dtype"]) for shard in found["shards"]]
    return np.concatenate(shards).tolist()


def opened_ids(*paths, tokenizer=BYTES, vocab_size=2**17, cache=None, **options):
    """Read them as training does."""
    opener = Opener(tokenizer, vocab_size, cache)
    stream = opener.local(list(map(str, paths)), ReadOptions(**options)).stream
    ids = np.empty(len(stream), np.int64)
    stream.read(0, ids)
    return ids.tolist()


def corpus_for(config, opener, rows):
    """The corpus of a job with no phases, ready for that many rows."""
    corpus = Corpus(config, opener)
    only = Stretch(Position(), 1, config.training.seq_len, tuple(corpus.quotas))
    corpus.follow([only], range(len(corpus.sources)), rows)
    return corpus
