"""A file is read as what it is, whatever its name, or it is refused."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import tarfile
from pathlib import Path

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
from titanlite.errors import UserError

SAVED_DATASET = Path(__file__).parents[1] / "fixtures/corpora/datasets"


def table(delimiter=",", header=("id", "text"), line_end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *enumerate(TEXTS)]
    )
    return text.getvalue().replace("\n", line_end).encode()


def arrow(new_writer):
    sink, data = io.BytesIO(), pa.table({"id": range(len(TEXTS)), "text": TEXTS})
    with new_writer(sink, data.schema) as writer:
        writer.write_table(data, max_chunksize=3)
    return sink.getvalue()


def tar(data):
    sink, member = io.BytesIO(), tarfile.TarInfo("a.jsonl")
    member.size = len(data)
    with tarfile.open(fileobj=sink, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
SAME = {
    **dict.fromkeys(["a.jsonlines", "a.txt", "train-00000", "lies.jsonl.gz"], jsonl(TEXTS)),
    **dict.fromkeys(["train-00000.gz", "packed.jsonl", "packed.zst"], gzip.compress(jsonl(TEXTS))),
    "a.jsonl.xz": lzma.compress(jsonl(TEXTS)),
    "a.jsonl.BZ2": bz2.compress(jsonl(TEXTS[:1])) + bz2.compress(jsonl(TEXTS[1:])),
    "pzstd.jsonl.zst": SKIPPABLE_FRAME + pa.compress(jsonl(TEXTS), "zstd", asbytes=True),
    "array.txt": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
    **dict.fromkeys(["a.csv", "UPPER.CSV", "table.txt", "commas.tsv"], table()),
    **dict.fromkeys(["a.tsv", "tabs.csv", "tabs.dat"], table("\t")),
    "bars.txt": table("|"),
    "spaced.dat": table(header=("id", " text")),
    "semicolons.csv": table(";"),
    "excel.csv": codecs.BOM_UTF8 + table(header=("ID", "Text"), line_end="\r\n") + b"\r\n",
    "blank.csv": b"\n" + table() + b" \n\n",
    "a.csv.xz": lzma.compress(table()),
    **dict.fromkeys(["a.arrow", "a.feather", "arrow.dat"], arrow(pa.ipc.new_file)),
    **dict.fromkeys(["stream.arrow", "stream"], arrow(pa.ipc.new_stream)),
    **dict.fromkeys(["parquet.txt", "parquet.jsonl"], parquet(TEXTS)),
}


@pytest.mark.parametrize("name", SAME)
def test_the_content_decides_how_a_file_is_read(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert opened_ids(tmp_path / name) == byte_ids(TEXTS)


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1}\nis an object,\nand this is prose.\n',
        "images,text,sound\nare media.\n",
        "Text, lies and videotape\nOnce upon a time, there was a cat.\n",
        "text, n = foo()\na, b = bar()\n",
        "[1] A footnote.\n",
        "PAR1 is a protein.\n",
        "\x1b[31mred\x1b[0m\n",
        "One stray \0 byte in a line.\n",
    ],
)
def test_prose_that_starts_like_something_else_is_prose(tmp_path, text):
    assert opened_ids(write(tmp_path / "a.txt", text.encode())) == byte_ids([text])


REFUSED = [
    ("a.jsonl.tar.gz", gzip.compress(tar(jsonl(TEXTS))), "tar archive"),
    ("a.txt", tar(jsonl(TEXTS)), "tar archive"),
    ("a.zip", b"PK\x03\x04" + b"x" * 99, "zip"),
    ("a.gz", gzip.compress(gzip.compress(b"text")), "gzip inside gzip"),
    ("a.parquet.gz", gzip.compress(parquet(TEXTS)), "parquet inside gzip"),
    *(
        (
            name,
            b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n",
            "git lfs pull",
        )
        for name in ("a.txt", "a.parquet", "a.jsonl.zst", "a.csv")
    ),
    ("a.txt", b"%PDF-1.7\n", "PDF"),
    ("a.wet", b"WARC/1.0\r\nWARC-Type: warcinfo\r\n", "WARC"),
    ("a.parquet", b"<html>Not found</html>", "neither Parquet nor Arrow"),
    ("a.txt", "Привет мир".encode("utf-16-le"), "not UTF-8"),
    ("a.csv", table().decode().encode("utf-16"), "not UTF-8"),
    ("a.txt", b"line\n" * 20_000 + bytes(512), "line 20001: a run of zero bytes"),
    ("a.txt", jsonl(TEXTS, "body"), "only 'id', 'body'.*text_field.*\n.*input_format"),
    ("a.dat", table(header=("id", "body")), "only 'id', 'body'.*text_field.*\n.*input_format"),
    ("a.txt", b'["one", "two"]', "expected an object.*\n.*input_format"),
    ("a.tsv", b'id\ttext\n1\t"One\n2\ttwo\n3\t5"\n', 'line 2: quotes join.*"tsv".*"raw_tsv"'),
    ("a.csv", table(header=("id", "body")), "only 'id', 'body'.*text_field"),
    ("a.csv", table(header=("text", "text")), "two columns"),
    ("a.csv", b"id,text\n1,one\n2,two,three\n", "line 3: 3 column"),
    ("a.csv", b'id,text\n1,"one\ntwo"\n2,caf\xe9\n', "line 4: this is not UTF-8"),
    ("a.csv", b'id,text\n1,one\n2,"two\n3,three\n', "line 3: the table is broken"),
    ("a.tsv", b'id\ttext\n1\t"One," he said.\n', "line 2.*raw_tsv"),
    ("a.arrow", arrow(pa.ipc.new_stream)[:-8], "cut off"),
    ("a.arrow", arrow(pa.ipc.new_file)[:-8], "cut off"),
]


@pytest.mark.parametrize(("name", "data", "why"), REFUSED, ids=[f"{r[0]}-{r[2]}" for r in REFUSED])
def test_what_is_not_text_never_becomes_text(tmp_path, name, data, why):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*{why}"):
        opened_ids(tmp_path / name)


@pytest.mark.parametrize(
    ("form", "data", "texts"),
    [
        ("text", jsonl(TEXTS), [jsonl(TEXTS).decode()]),
        ("text", b"a" + bytes(99) + b"z", ["a" + "\0" * 99 + "z"]),
        ("raw_tsv", b'id\ttext\n1\t"One," he said.\n2\t"Two"\n', ['"One," he said.', '"Two"']),
        ("tsv", b'id\ttext\n1\t"if x:\n\ty"\n', ["if x:\n\ty"]),
        ("csv", b"text\none\ntwo\n", ["one", "two"]),
    ],
    ids=["json", "zeros", "quotes", "quoted tabs", "one column"],
)
def test_the_key_settles_an_ambiguous_file(tmp_path, form, data, texts):
    file = write(tmp_path / "a.txt", data)
    assert run_prepare(file, tmp_path / "out", f"--input-format={form}") == 0
    assert shard_ids(tmp_path / "out") == byte_ids(texts)


def test_bad_rows_can_be_skipped_and_a_long_field_is_whole(tmp_path):
    long = "word " * 60_000
    file = write(tmp_path / "a.csv", b"id,text\n1\n2,caf\xe9\n3," + long.encode())
    assert run_prepare(file, tmp_path / "out", "--skip-bad-lines") == 0
    assert shard_ids(tmp_path / "out") == byte_ids([long])
    assert manifest_of(tmp_path / "out")["skipped_lines"] == 2


def test_prepare_says_how_it_read_each_kind_of_file(tmp_path, capsys):
    for name, data in ("a.jsonl.gz", jsonl(TEXTS)), ("b.txt", table(";")), ("c.txt", b"Prose."):
        write(tmp_path / "in" / name, data)
    assert run_prepare(tmp_path / "in", tmp_path / "out") == 0
    said = capsys.readouterr().out
    assert all(kind in said for kind in ("JSON records (gzip)", "';' between", "as plain text"))


def test_a_dataset_that_was_saved_to_disk_is_its_text():
    assert opened_ids(SAVED_DATASET) == opened_ids(SAVED_DATASET / "*") == byte_ids(TEXTS)


def test_a_table_with_no_text_beside_a_corpus_is_left_out_and_named(tmp_path, caplog):
    write(tmp_path / "a.jsonl", jsonl(TEXTS))
    write(tmp_path / "b.csv", table())
    write(tmp_path / "sizes.csv", b"file,bytes\na,1\n")
    assert opened_ids(tmp_path) == byte_ids(TEXTS * 2)
    assert "sizes.csv" in caplog.text


def test_a_file_with_several_names_is_read_once(tmp_path, caplog):
    file = write(tmp_path / "in/a.jsonl", jsonl(TEXTS))
    (tmp_path / "in/b.jsonl").symlink_to(file)
    os.link(file, tmp_path / "in/c.jsonl")
    assert opened_ids(tmp_path / "in", tmp_path / "in/../in/a.jsonl") == byte_ids(TEXTS)
    assert "read once" in caplog.text
    assert run_prepare(file, tmp_path / "shards") == 0
    (tmp_path / "latest").symlink_to("shards")
    assert opened_ids(tmp_path / "shards", tmp_path / "latest") == byte_ids(TEXTS)


@pytest.mark.parametrize("pattern", ["", "*.jsonl", "**/*.jsonl", "[a-c].jsonl"])
def test_brackets_in_a_folders_name_are_part_of_the_name(tmp_path, pattern):
    write(tmp_path / "crawl[12]/a.jsonl", jsonl(TEXTS))
    write(tmp_path / "crawl1/a.jsonl", jsonl(["another corpus"]))
    assert opened_ids(tmp_path / "crawl[12]" / pattern) == byte_ids(TEXTS)
    (tmp_path / "all").mkdir()
    for name in "crawl[12]", "crawl1":
        (tmp_path / name).rename(tmp_path / "all" / name)
    assert opened_ids(tmp_path / "a*/crawl[12]" / pattern) == byte_ids(TEXTS)


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("train.csv", table(header=("id", "body")), "no field 'text'"),
        ("train.tar", tar(b"text"), "no file of a known format but LICENSE"),
        ("json-test.arrow", arrow(pa.ipc.new_stream), "several splits"),
        ("saved/dataset_dict.json", b"{}", "several splits"),
    ],
    ids=["table", "tar", "cache", "saved"],
)
def test_a_folder_gives_neither_its_licence_alone_nor_its_test_split(tmp_path, name, data, why):
    write(tmp_path / "LICENSE.txt", b"All rights reserved.")
    write(tmp_path / name, data)
    with pytest.raises(UserError, match=why):
        opened_ids(tmp_path)


def test_by_name_reads_a_folder_as_the_first_release_did(tmp_path):
    for name, data in ("a.txt", table()), ("c.csv", table()), ("d.jsonl.gz", jsonl(TEXTS)):
        write(tmp_path / "in" / name, data)
    (tmp_path / "in/b.txt").symlink_to("a.txt")
    expected = byte_ids([table().decode()] * 2 + TEXTS)
    assert opened_ids(tmp_path / "in", format="by_name") == expected


def test_shards_of_a_table_that_was_read_as_plain_text_are_not_taken_for_its_rows(tmp_path):
    file = write(tmp_path / "a.csv", table())
    assert run_prepare(file, tmp_path / "out", "--input-format=by_name") == 0
    assert run_prepare(file, tmp_path / "out") == 2
    assert opened_ids(file, format="by_name") != opened_ids(file) == byte_ids(TEXTS)


def test_prepare_continues_when_its_own_shards_match_the_glob(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", jsonl(TEXTS))
    assert [run_prepare("**/*", "out") for _ in range(2)] == [0, 0]
    with pytest.raises(UserError, match="Train on its folder, out"):
        opened_ids("out/*.tokens")
