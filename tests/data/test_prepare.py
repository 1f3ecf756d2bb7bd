import hashlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.corpora import (
    BYTES,
    TEXTS,
    byte_ids,
    jsonl,
    manifest_of,
    opened_ids,
    run_prepare,
    shard_ids,
    write,
)
from titanlite.data.tokenizer import Tiktoken
from titanlite.errors import UserError

DOCUMENTS = [f"{n} {TEXTS[n % 4]}" * (30_000 if n == 700 else 20) for n in range(1200)]
SMALL_SHARDS = "--shard-tokens=200000"
KILLED_AT_THE_SIXTH_BATCH = """
import itertools, os, signal, sys
from titanlite.cli import main
from titanlite.data import prepare

count, calls = prepare._count, itertools.count(1)
prepare._count = lambda *a: count(*a) if next(calls) < 6 else os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for n in range(3):
        write(folder / f"{n}.jsonl", jsonl(DOCUMENTS[400 * n : 400 * (n + 1)]))
    return folder


@pytest.fixture(scope="module")
def shards(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    assert run_prepare(text, out, SMALL_SHARDS, "--workers=1") == 0
    return out


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


def test_the_manifest_has_the_counts_and_checksums(shards):
    found, ids = manifest_of(shards), byte_ids(DOCUMENTS)
    assert shard_ids(shards) == ids and len(found["shards"]) > 5
    assert (found["format_version"], found["dtype"]) == (1, "uint16")
    assert (found["documents"], found["tokens"]) == (1200, len(ids))
    assert found["text_bytes"] == len("".join(DOCUMENTS).encode())
    for shard in found["shards"]:
        assert shard["sha256"] == hashlib.sha256((shards / shard["file"]).read_bytes()).hexdigest()


@pytest.mark.parametrize("workers", [2, 5])
def test_any_worker_count_writes_the_same_bytes(text, shards, tmp_path, workers):
    assert run_prepare(text, tmp_path, SMALL_SHARDS, f"--workers={workers}") == 0
    assert contents(tmp_path) == contents(shards)


def test_a_killed_job_keeps_its_shards_and_ends_with_the_same_bytes(text, shards, tmp_path):
    words = ["prepare", text, f"--out={tmp_path}", SMALL_SHARDS]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_SIXTH_BATCH, *words])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="not finished"):
        opened_ids(tmp_path)
    os.utime(tmp_path / "shard-00000.tokens", (1, 1))
    assert run_prepare(text, tmp_path, SMALL_SHARDS) == 0
    assert contents(tmp_path) == contents(shards)
    assert (tmp_path / "shard-00000.tokens").stat().st_mtime == 1


def test_parts_join_into_the_whole_and_a_missing_one_is_named(text, tmp_path):
    assert run_prepare(text, tmp_path, "--part=1/2") == 0
    with pytest.raises(UserError, match="--part 0/2"):
        opened_ids(tmp_path)
    assert run_prepare(text, tmp_path, "--part=0/2") == 0
    assert opened_ids(tmp_path) == opened_ids(tmp_path / "part-*") == byte_ids(DOCUMENTS)
    assert [run_prepare(text, tmp_path, f"--part={p}") for p in ("2/2", "0/4", "x")] == [2] * 3


def test_a_folder_with_other_contents_is_left_alone(text, shards, tmp_path):
    write(tmp_path / "notes.txt", b"mine")
    before = contents(tmp_path), contents(shards)
    assert run_prepare(text, tmp_path) == run_prepare(tmp_path, shards) == 2
    assert (contents(tmp_path), contents(shards)) == before


def test_shards_named_beside_text_are_refused_and_not_dropped(text, shards):
    with pytest.raises(UserError, match="Name them apart"):
        opened_ids(shards, text)


def test_shards_inside_a_folder_of_text_are_not_text(shards, tmp_path):
    write(tmp_path / "a.jsonl", jsonl(TEXTS))
    shutil.copytree(shards, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert opened_ids(tmp_path) == byte_ids(TEXTS)


@pytest.mark.parametrize(
    ("name", "damage", "why"),
    [
        ("shard-00001.tokens", lambda data: data[:-2], "should have"),
        ("shard-00001.tokens", lambda data: data[2:] + data[:2], "checksum"),
        ("manifest.json", lambda data: data[:-20], "line"),
        ("manifest.json", lambda data: data.replace(b'version": 1', b'version": 2'), "version 2"),
        ("manifest.json", lambda data: data.replace(b'"shards"', b'"other"'), "damaged"),
    ],
)
def test_damage_is_an_error_that_names_the_file(shards, tmp_path, name, damage, why):
    file = shutil.copytree(shards, tmp_path / "copy") / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"{name}.*{why}"):
        opened_ids(file.parent)


def test_the_cache_is_reused_until_the_file_or_the_tokenizer_changes(tmp_path):
    file, cache = write(tmp_path / "a.txt", b"abc"), tmp_path / "cache"
    assert opened_ids(file, cache=cache) == [97, 98, 99, 256]
    (shard,) = cache.glob("*/*.tokens")
    os.utime(shard, (1, 1))
    opened_ids(file, cache=cache)
    assert [each.stat().st_mtime for each in cache.glob("*/*.tokens")] == [1]

    other = Tiktoken(BYTES.pattern, BYTES.ranks | {b"ab": 70_000}, BYTES.specials)
    assert opened_ids(file, tokenizer=other, cache=cache) == [70_000, 99, 256]
    with pytest.raises(UserError, match="another tokenizer"):
        opened_ids(shard.parent, tokenizer=other)
    file.write_bytes(b"abd")
    assert opened_ids(file, cache=cache) == [97, 98, 100, 256]


def test_jobs_that_share_a_cache_tokenize_once(tmp_path, monkeypatch):
    file, calls, encode = write(tmp_path / "a.jsonl", jsonl(DOCUMENTS[:99])), [], BYTES.encode_batch
    monkeypatch.setattr(BYTES, "encode_batch", lambda texts: calls.extend(texts) or encode(texts))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: opened_ids(file, cache=tmp_path / "cache"), range(4)))
    assert results == [byte_ids(DOCUMENTS[:99])] * 4
    assert calls == DOCUMENTS[:99]
