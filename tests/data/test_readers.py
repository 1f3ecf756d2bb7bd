import bz2
import codecs
import gzip
import json
import lzma
import tracemalloc

import pyarrow as pa
import pytest

from tests.data.corpora import (
    TEXTS,
    byte_ids,
    jsonl,
    manifest_of,
    opened_ids,
    parquet,
    run_prepare,
    shard_ids,
    write,
)
from titanlite.data import readers
from titanlite.errors import UserError

BOM = codecs.BOM_UTF8
RECORDS = [{"text": text} for text in TEXTS]
PRETTY = json.dumps(RECORDS, indent=1).encode()
SAME = {
    **dict.fromkeys(["a.jsonl", "a.json", "a.ndjson", "a.json.gz", "a.jsonl.zst"], jsonl(TEXTS)),
    **dict.fromkeys(["UPPER.JSONL", "UPPER.JSONL.GZ"], jsonl(TEXTS)),
    **dict.fromkeys(["pretty.json", "pretty.json.zst", "pretty.jsonl"], PRETTY),
    **dict.fromkeys(["a.parquet", "UPPER.PARQUET"], parquet(TEXTS)),
    **dict.fromkeys(["bom.jsonl", "bom.jsonl.gz"], BOM + jsonl(TEXTS)),
    "array.json": json.dumps(RECORDS).encode(),
    "windows.json": BOM + PRETTY.replace(b"\n", b"\r\n"),
    "crlf.jsonl": jsonl(TEXTS).replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + jsonl(TEXTS).replace(b"\n", b"\n \n"),
    "unended.jsonl": jsonl(TEXTS).rstrip(),
    "empty.jsonl": jsonl(["", *TEXTS[:2], " \n", *TEXTS[2:]]),
    "empty.parquet": parquet(["", *TEXTS]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_and_spelling_gives_the_same_tokens(tmp_path, monkeypatch, name):
    monkeypatch.setattr(readers, "READ_BYTES", 7)
    assert run_prepare(write(tmp_path / name, SAME[name]), tmp_path / "out") == 0
    assert shard_ids(tmp_path / "out") == opened_ids(tmp_path / name) == byte_ids(TEXTS)


@pytest.mark.parametrize("pattern", ["in", "in/**/*.*", "in/*"])
@pytest.mark.parametrize("windows", [False, True])
def test_each_text_file_of_a_folder_or_glob_is_a_document(tmp_path, monkeypatch, pattern, windows):
    monkeypatch.setattr(readers, "READ_BYTES", 7)
    names = ["a.txt", "b.MD", "c.txt.gz", "d/e.txt.zst", "empty.txt", ".hidden.txt"]
    for name, text in zip(names, [*TEXTS, "", "unseen"], strict=True):
        data = BOM + f"\n{text}\n\n".replace("\n", "\r\n").encode() if windows else text.encode()
        write(tmp_path / "in" / name, data)
    assert opened_ids(tmp_path / pattern) == byte_ids(TEXTS)


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", jsonl), ("a.parquet", parquet)])
def test_the_text_field_can_be_chosen(tmp_path, name, form):
    file = write(tmp_path / name, form(TEXTS, "body"))
    assert run_prepare(file, tmp_path / "out", "--text-field=body") == 0
    assert shard_ids(tmp_path / "out") == byte_ids(TEXTS)


GOOD = jsonl(TEXTS[:2])
MANY = jsonl(map(str, range(2000)))
BAD_LINES = {
    b'{"text": "cut': "not valid JSON",
    b"{": "not valid JSON",
    b"[INFO] started": "not valid JSON",
    b'{"body": "x"}': "no field 'text', only 'body'",
    b'{"text": null}': "not text",
    b'"text"': "expected an object",
    b'{"text": "caf\xe9"}': "not UTF-8",
    b'{"text": "\\ud83d"}': "surrogate",
}
BAD = [
    *(("a.jsonl", GOOD + line + b"\n" + GOOD, "line 3", why) for line, why in BAD_LINES.items()),
    ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3", "not UTF-8"),
    ("a.txt", "one".encode("utf-16"), "line 1", "UTF-16"),
    ("a.json", b'[\n{"text": "a"},\n{"text" "b"}\n]', "line 3", "broken"),
    ("a.json", b'[\n{"text": "a"},\n', "line 3", "cut off"),
    ("a.jsonl.gz", gzip.compress(MANY)[:-200], "line ", "cut off"),
    ("a.jsonl.gz", gzip.compress(MANY)[:-4], "line ", "cut off"),
    ("a.jsonl.zst", pa.compress(MANY, "zstd", asbytes=True)[:-20], "line ", "cut off"),
    ("a.jsonl.gz", b"", "line 1", "no bytes"),
    ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x09\0\0x", "line 1", "--long=31"),  # A 2 GiB window.
    ("a.jsonl.xz", lzma.compress(MANY)[:-20], "line ", "cut off"),
    ("a.jsonl.bz2", bz2.compress(MANY)[:-20], "line ", "cut off"),
    ("a.parquet", parquet(TEXTS)[:-20], "row 1", "cut off"),
    ("a.parquet", parquet([*TEXTS, None]), "row 5", "not text"),
    ("a.parquet", parquet(TEXTS, "body"), "", "no field 'text'"),
    ("a.jsonl", b"\n", "", "no text"),
]


@pytest.mark.parametrize(("name", "data", "place", "why"), BAD, ids=[f"{b[0]}-{b[3]}" for b in BAD])
def test_bad_input_is_named_and_leaves_nothing_usable(tmp_path, capsys, name, data, place, why):
    (tmp_path / name).write_bytes(data)
    assert run_prepare(tmp_path / name, tmp_path / "out") == 2
    message = capsys.readouterr().err
    assert f"{tmp_path / name}{place and ', '}{place}" in message and why in message
    with pytest.raises(UserError, match="not finished"):
        opened_ids(tmp_path / "out")
    assert run_prepare(write(tmp_path / "mended.jsonl", GOOD), tmp_path / "out") == 0
    assert shard_ids(tmp_path / "out") == byte_ids(TEXTS[:2])


@pytest.mark.parametrize("bad", BAD_LINES)
def test_bad_lines_can_be_skipped_and_are_counted(tmp_path, capsys, bad):
    file = write(tmp_path / "a.jsonl", bad + b"\n" + GOOD + bad + b"\n" + jsonl(TEXTS[2:]))
    assert run_prepare(file, tmp_path / "out", "--skip-bad-lines") == 0
    assert shard_ids(tmp_path / "out") == byte_ids(TEXTS)
    assert manifest_of(tmp_path / "out")["skipped_lines"] == 2
    assert "2 bad line(s) skipped" in capsys.readouterr().out


def test_a_line_past_the_limit_is_refused_without_being_read(tmp_path, capsys):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write(GOOD)
        file.truncate(2**34)
    assert run_prepare(tmp_path / "a.jsonl", tmp_path / "out") == 2
    assert "line 3: the line is over 64 MiB" in capsys.readouterr().err


def test_a_line_past_the_limit_is_skipped_as_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_BYTES", 200)
    file = write(tmp_path / "a.jsonl", jsonl(["x" * 999, *TEXTS]))
    assert run_prepare(file, tmp_path / "out", "--skip-bad-lines") == 0
    assert shard_ids(tmp_path / "out") == byte_ids(TEXTS)
    assert manifest_of(tmp_path / "out")["skipped_lines"] == 1


def test_a_huge_document_is_never_held_whole(tmp_path):
    size = 12 * 2**20
    file = write(tmp_path / "a.txt.gz", b"one two " * (size // 8))
    tracemalloc.start()
    try:
        assert run_prepare(file, tmp_path / "out", "--workers=1") == 0
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()
    found = manifest_of(tmp_path / "out")
    assert (found["documents"], found["tokens"]) == (1, size + 1)
