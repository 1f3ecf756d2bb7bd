import struct

import numpy as np
import pytest

from tests.data.corpora import opened_ids
from titanlite.errors import UserError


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


LAYOUTS = [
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
