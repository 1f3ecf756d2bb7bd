import json
import shutil

import pytest

from tests.data.corpora import byte_ids, opened_ids, run_prepare, write
from titanlite.errors import UserError

TEXTS = [f"file {name}" for name in "abc"]


def corpus(folder, texts=TEXTS):
    for number, text in enumerate(texts):
        write(folder / f"{number}.txt", text.encode())
    return folder


def prepare_parts(text, out, *which):
    assert [run_prepare(text, out, f"--part={part}") for part in which] == [0] * len(which)


@pytest.mark.parametrize(
    ("texts", "flags"),
    [([*TEXTS, "d"], []), (["file x", *TEXTS[1:]], []), (TEXTS, ["--input-format=text"])],
)
def test_parts_of_other_inputs_are_refused_when_made_and_when_gathered(tmp_path, texts, flags):
    prepare_parts(corpus(tmp_path / "a"), tmp_path / "out", "0/2")
    other = corpus(tmp_path / "b", texts)
    assert run_prepare(other, tmp_path / "out", "--part=1/2", *flags) == 2
    assert run_prepare(other, tmp_path / "elsewhere", "--part=1/2", *flags) == 0
    shutil.copytree(tmp_path / "elsewhere", tmp_path / "out", dirs_exist_ok=True)
    for name in "out", "out/*":
        with pytest.raises(UserError, match="cut from different files"):
            opened_ids(tmp_path / name)


def test_machines_may_have_the_inputs_at_other_paths_and_keep_their_parts(tmp_path, caplog):
    for number in range(2):
        prepare_parts(corpus(tmp_path / f"in{number}"), tmp_path / f"out{number}", f"{number}/2")
    assert opened_ids(tmp_path / "out*/part-*") == byte_ids(TEXTS)
    assert not caplog.records


def test_a_glob_does_not_hide_a_missing_part_and_a_chosen_one_is_named(tmp_path, caplog):
    prepare_parts(corpus(tmp_path / "in"), tmp_path / "out", "0/3", "2/3")
    with pytest.raises(UserError, match="--part 1/3"):
        opened_ids(tmp_path / "out/*")
    assert opened_ids(tmp_path / "out/part-00002-of-00003") == byte_ids(TEXTS[2:])
    assert "Only 1 of the 3 parts" in caplog.text


def test_a_copy_of_one_part_does_not_stand_in_for_another(tmp_path):
    prepare_parts(corpus(tmp_path / "in"), out := tmp_path / "out", "0/2")
    shutil.copytree(out / "part-00000-of-00002", out / "part-00001-of-00002")
    with pytest.raises(UserError, match="both part 0"):
        opened_ids(out)


def test_parts_of_the_first_release_open_with_a_warning(tmp_path, caplog):
    prepare_parts(corpus(tmp_path / "in"), tmp_path / "out", "0/2", "1/2")
    for file in tmp_path.glob("out/*/manifest.json"):
        contents = json.loads(file.read_text())
        del contents["part"], contents["read_as"]
        file.write_text(json.dumps(contents))
    assert opened_ids(tmp_path / "out") == byte_ids(TEXTS)
    assert "too old to prove" in caplog.text


def test_two_splits_of_one_corpus_are_not_read_together(tmp_path):
    prepare_parts(corpus(tmp_path / "in"), tmp_path / "out1", "0/1")
    prepare_parts(tmp_path / "in", tmp_path / "out2", "0/2", "1/2")
    with pytest.raises(UserError, match="two splits"):
        opened_ids(tmp_path / "out*")
