import gzip
import json
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.data.corpora import TEXTS, byte_ids, jsonl, opened_ids, parquet, write
from tests.data.other_writers import documents
from titanlite.data.formats import ReadOptions
from titanlite.data.sources import Opener
from titanlite.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures/corpora"
NARROW, WIDE = SimpleNamespace(vocab_size=2**16), SimpleNamespace(vocab_size=2**16 + 1)


def npy(stem, ids):
    np.save(stem.with_suffix(".npy"), ids.reshape(10, -1))
    return stem.with_suffix(".npy")


def nanogpt(stem, ids):
    ids.tofile(stem.with_suffix(".bin"))
    return stem.with_suffix(".bin")


def llmc(stem, ids):
    header = np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if ids.itemsize == 2 else (20240801, 7)), len(ids)
    stem.with_suffix(".bin").write_bytes(header.tobytes() + ids.tobytes())
    return stem.with_suffix(".bin")


def megatron(stem, ids):
    lengths = np.array([3, 50, len(ids) - 53], "<i4")
    pointers = np.array([0, 3, 53], "<i8") * ids.itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {2: 8, 4: 4}[ids.itemsize], 3, 4)
    index = header + lengths.tobytes() + pointers.tobytes() + np.arange(4, dtype="<i8").tobytes()
    stem.with_suffix(".idx").write_bytes(index)
    return nanogpt(stem, ids)


def lit_gpt(stem, ids):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, {2: 8, 4: 4}[ids.itemsize], len(ids))
    return write(stem.with_suffix(".bin"), header + ids.tobytes())


LAYOUTS = [
    *((lit_gpt, "<u2"), (lit_gpt, "<i4")),
    *((npy, dtype) for dtype in ("<u2", "<i8", ">u4")),
    *((nanogpt, "<u2"), (llmc, "<u2"), (llmc, "<u4"), (megatron, "<u2"), (megatron, "<i4")),
]


def some_ids(dtype):
    return np.linspace(5, 65_535 if "2" in dtype else 128_255, 200).astype(dtype)


@pytest.mark.parametrize(("writer", "dtype"), LAYOUTS)
def test_token_files_are_read_in_place(tmp_path, writer, dtype):
    ids = some_ids(dtype)
    file = writer(tmp_path / "a", ids)
    writer(tmp_path / "b", ids[::-1].copy())
    assert opened_ids(file) == ids.tolist()
    assert opened_ids(tmp_path, cache=tmp_path / "cache") == [*ids, *ids[::-1]]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", ["a", "a.idx", "a.*"])
def test_a_megatron_pair_answers_to_any_of_its_names(tmp_path, name):
    megatron(tmp_path / "a", some_ids("<i4"))
    assert opened_ids(tmp_path / name) == some_ids("<i4").tolist()


@pytest.mark.parametrize(("writer", "dtype"), LAYOUTS)
def test_a_foreign_or_cut_off_file_is_named(tmp_path, writer, dtype):
    file = writer(tmp_path / "a", some_ids(dtype))
    with pytest.raises(UserError, match=f"{file} holds the token id"):
        opened_ids(file, vocab_size=int(some_ids(dtype).max()))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{file} (should have|is cut off)"):
        opened_ids(file)


@pytest.mark.parametrize("bad", [-1, 300])
def test_one_bad_id_deep_in_a_large_file_is_caught_when_it_is_read(tmp_path, bad):
    ids = np.zeros(2_000_000, np.int16)
    ids[50_000] = bad
    with pytest.raises(UserError, match=f"a.npy holds the token id {bad},"):
        opened_ids(npy(tmp_path / "a", ids), vocab_size=300)


@pytest.mark.parametrize(("writer", "dtype"), [(npy, "<f4"), (nanogpt, "<u4")])
def test_ids_of_the_wrong_type_are_not_misread(tmp_path, writer, dtype):
    with pytest.raises(UserError, match=r"integer token ids|wider than uint16"):
        opened_ids(writer(tmp_path / "a", some_ids(dtype)))


@pytest.mark.parametrize(
    ("name", "largest_id", "tokenizer"),
    [
        *(("dolma-16", 50_279, NARROW), ("dolma-32", 128_255, WIDE)),
        *(("datatrove-16", 50_279, WIDE), ("datatrove-32", 128_255, NARROW)),
        *(("litdata-flat", 128_255, NARROW), ("litdata-items", 128_255, NARROW)),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*"])
def test_what_other_tools_wrote_gives_their_ids(caplog, name, largest_id, tokenizer, pattern):
    ids = [each for document in documents(largest_id) for each in document]
    assert opened_ids(FIXTURES / name / pattern, tokenizer=tokenizer) == ids
    assert not caplog.records


def test_any_run_of_ids_is_found_between_the_sizes_of_litdatas_items():
    stream = Opener(WIDE, 2**17).local([str(FIXTURES / "litdata-items")], ReadOptions()).stream
    ids = [each for document in documents(128_255) for each in document]
    for start in range(0, 130):
        for count in 1, 3, 40:
            stream.read(start, row := np.empty(count, np.int64))
            assert row.tolist() == ids[start : start + count]


@pytest.mark.parametrize("name", ["datatrove-32", "litdata-flat", "litdata-items"])
def test_a_file_that_is_shorter_than_its_index_says_is_refused(tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    file = min(file for file in folder.iterdir() if file.suffix in (".ds", ".bin"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{file} (should have|is cut off)"):
        opened_ids(folder)


def test_chunks_that_cannot_be_read_in_place_are_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "litdata-flat", tmp_path / "chunks")
    index = json.loads((folder / "index.json").read_text())
    for change, why in ({"compression": "zstd"}, "compressed"), ({"data_format": ["str"]}, "flat"):
        (folder / "index.json").write_text(json.dumps(index | {"config": index["config"] | change}))
        with pytest.raises(UserError, match=why):
            opened_ids(folder)
    (folder / "index.json").unlink()
    with pytest.raises(UserError, match=r"no index\.json"):
        opened_ids(folder)


def test_a_file_that_dolma_did_not_finish_is_refused(tmp_path):
    write(tmp_path / "a.npy", some_ids("<u2").tobytes() + bytes(2**14))
    write(tmp_path / "a.csv.gz", b"0,200,id,source,0\n")
    with pytest.raises(UserError, match="Dolma was stopped"):
        opened_ids(tmp_path)


@pytest.mark.parametrize("name", ["a.npy", "a.ds", "a.bin"])
@pytest.mark.parametrize(("dtype", "tokenizer"), [("uint16", WIDE), ("uint32", NARROW)])
def test_a_width_that_the_tokenizer_gets_wrong_is_settled_by_the_key(
    tmp_path, name, dtype, tokenizer
):
    ids = np.linspace(5, 50_000, 200).astype(dtype)
    file = write(tmp_path / name, ids.tobytes())
    assert opened_ids(file, tokenizer=tokenizer, token_dtype=dtype) == ids.tolist()
    if (name, dtype) == ("a.bin", "uint16"):  # This is nanoGPT's format, under any tokenizer.
        assert opened_ids(file, tokenizer=tokenizer) == ids.tolist()
    else:
        with pytest.raises(UserError, match=r"training\.token_dtype"):
            opened_ids(file, tokenizer=tokenizer)


def test_bare_ids_of_64_bits_need_the_key(tmp_path):
    file = nanogpt(tmp_path / "a", some_ids("<i8"))
    with pytest.raises(UserError, match=r"wider than uint32.*token_dtype"):
        opened_ids(file, tokenizer=WIDE)
    assert opened_ids(file, token_dtype="uint64") == some_ids("<i8").tolist()


def test_what_a_writer_leaves_beside_its_tokens_is_left_out(tmp_path):
    nanogpt(tmp_path / "a", some_ids("<u2"))
    for name in "index.json", "stats.json", "logs/run.txt", "README.md", "label_mask.npy":
        write(tmp_path / name, b"[1, 2]")
    assert opened_ids(tmp_path) == some_ids("<u2").tolist()


def test_a_recorded_width_wins_over_the_key_and_says_so(tmp_path, caplog):
    file = llmc(tmp_path / "a", some_ids("<u4"))
    assert opened_ids(file, token_dtype="uint16") == some_ids("<u4").tolist()
    assert "records that its ids are uint32" in caplog.text


@pytest.mark.parametrize("writer", [npy, lit_gpt])
@pytest.mark.parametrize("name", ["b.bin", "b.npy", "b"])
def test_a_header_is_known_under_any_name(tmp_path, writer, name):
    file = writer(tmp_path / "a", some_ids("<u2")).rename(tmp_path / name)
    assert opened_ids(file) == some_ids("<u2").tolist()


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("a.bin", jsonl(TEXTS), "looks like text"),
        ("a.bin", gzip.compress(jsonl(TEXTS)), "looks like gzip"),
        ("a.npy", parquet(TEXTS), "looks like parquet"),
        ("a.bin", b"PK\x03\x04" + bytes(60), "zip"),
        ("a.npy", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 90\n", "LFS"),
        ("a.bin.gz", gzip.compress(bytes(64)), "Unpack"),
        ("label_mask.npy", b"\0\1" * 32, "loss mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_only_named_as_tokens_is_refused(tmp_path, name, data, why):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name} .*{why}"):
        opened_ids(tmp_path / name)


def test_text_under_a_name_of_tokens_is_read_once_the_key_says_so(tmp_path):
    assert opened_ids(write(tmp_path / "a.bin", jsonl(TEXTS)), format="jsonl") == byte_ids(TEXTS)
