"""`titanlite rows`, and passing over rows. The reference is what the step function was given."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.corpora import EOS, jsonl, run_prepare, write
from tests.support.batches import rows_by_step
from tests.support.jobs import metrics
from tests.support.runs import TEXT, command, job, train
from tests.support.saves import assert_same_run, names, saving, succeed

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures/v1_runs"


def joined(lists):
    return [item for each in lists for item in each]


def shown(run, step, *more):
    said = command("rows", run, f"--step={step}", "--json", *more)
    assert said.status == 0, said.err
    return [json.loads(line) for line in said.out.splitlines()]


def inputs_shown(run, steps):
    return {step: [row["tokens"][:-1] for row in shown(run, step)] for step in steps}


def test_it_follows_phases_skips_resumes_and_new_data_with_no_checkpoint_left(tmp_path):
    run = tmp_path / "run"
    other = write(tmp_path / "other.txt", TEXT.upper().encode())
    sources = (
        f"--training.sources=[{{dataset_path='{tmp_path}/text.txt'}},{{dataset_path='{other}'}}]"
    )
    phases = "--training.phases=[{start_step=4,seq_len=8,weights=[1,3]}]"
    words = saving(run, "--training.dataset_path=None", sources, phases, steps=8)
    seen = rows_by_step(words, stop_in=2)
    seen |= rows_by_step(
        [*words, "--training.global_batch_size=4", "--training.skip_rows=18-22"], 2, 4
    )
    seen |= rows_by_step([*words, "--debug.seed=5", "--checkpoint.allow_new_data"])
    shutil.rmtree(run / "checkpoint")
    assert inputs_shown(run, range(1, 9)) == seen
    assert [row["row"] for row in shown(run, 3)] == [16, 17, 23, 24]
    assert sorted(row["source"] for row in shown(run, 5)) == [0, 1, 1, 1]
    assert "has no step 9" in command("rows", run, "--step=9").err


@pytest.mark.parametrize("is_prepared", [False, True])
def test_each_place_is_where_its_tokens_are_in_its_file(is_prepared, tmp_path):
    texts = {
        "a.txt": [TEXT[:70]],
        "b.jsonl": ["first", "second one", "third"],
        "c.txt": [TEXT[99:200]],
    }
    for name, documents in texts.items():
        write(
            tmp_path / "text" / name, jsonl(documents) if "json" in name else documents[0].encode()
        )
    write(tmp_path / "text/b0.txt", b"")
    data = tmp_path / "text"
    if is_prepared:
        run_prepare(data, data := tmp_path / "shards", "--shard-tokens=1")
    train(tmp_path / "run", f"--training.dataset_path={data}", "--training.holdout=0")
    ids = {
        name: [n for text in each for n in (*text.encode(), EOS)] for name, each in texts.items()
    }
    rows = [row for step in (1, 2) for row in shown(tmp_path / "run", step)]
    for row in rows:
        found = [ids[Path(p["file"]).name][p["start"] :][: p["size"]] for p in row["places"]]
        assert joined(found) == row["tokens"]
    assert max(len(row["places"]) for row in rows) == 2


def test_examples_are_named_by_their_numbers(tmp_path):
    for name in "ab":
        lines = (json.dumps({"prompt": f"{name}{n}", "completion": "!"}) for n in range(9))
        write(tmp_path / f"set/{name}.jsonl", "\n".join(lines).encode())
    train(
        tmp_path / "run",
        f"--training.dataset_path={tmp_path / 'set'}",
        "--model.args.mask_documents=true",
    )
    for row in shown(tmp_path / "run", 1):
        named = [
            f"{Path(each['file']).stem}{each['start']}!<|endoftext|>" for each in row["places"]
        ]
        assert row["text"] == "".join(named) and sum(row["counted"]) == 2 * len(named)


def test_control_characters_are_spelled_out(tmp_path):
    write(tmp_path / "text.txt", "a\x1b[2J\x07\u202e\x9b\n".encode() * 40)
    train(tmp_path / "run", "--training.input_format=text")
    said = command("rows", tmp_path / "run", "--step=1").out
    assert r"| a\x1b[2J\x07\u202e\x9b" in said and not set(said) & set("\x1b\x07\u202e\x9b")
    assert command("rows", tmp_path / "run", "--step=1", "--json").out.isascii()


def test_data_is_found_from_elsewhere_or_by_a_flag_and_is_never_other_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "run", "--training.dataset_path=text.txt")
    expected = inputs_shown("run", [2])
    monkeypatch.chdir(tmp_path / "run")
    assert inputs_shown(".", [2]) == expected
    moved = (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    assert "--training.dataset_path=PATH" in command("rows", ".", "--step=2").err
    assert shown(".", 2, f"--training.dataset_path={moved}")[0]["tokens"][:-1] == expected[2][0]
    write(tmp_path / "text.txt", TEXT.replace("7", "8").encode())
    assert "is not what . was trained on" in command("rows", ".", "--step=2").err


def test_the_first_releases_runs_show_the_rows_that_it_took(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE, tmp_path / "old"))
    taken = json.loads(Path("inputs.json").read_text())
    assert inputs_shown("runs/seed-1", range(1, 7)) == {int(k): v for k, v in taken.items()}
    assert Path(shown("runs/seed-1", 1)[0]["places"][0]["file"]).name in ("a.txt", "b.txt")


def test_a_run_goes_back_and_passes_over_rows_for_good(tmp_path):
    plain = joined(rows_by_step(saving(tmp_path / "run", steps=8)).values())
    skip, expected = "--training.skip_rows=20-29,40", plain[:20] + plain[30:40] + plain[41:]
    seen = rows_by_step(saving(tmp_path / "unbroken", skip, steps=6))
    assert joined(seen.values()) == expected[:48]

    said = command(*saving(tmp_path / "run", skip, steps=9))
    assert said.status and "Go back to an earlier one with checkpoint.load_step" in said.err
    succeed(saving(tmp_path / "run", skip, "--checkpoint.load_step=2", steps=6), stop_in=1)
    shutil.rmtree(tmp_path / "run/checkpoint/step-3")  # As if it was killed before its first save.
    succeed(saving(tmp_path / "run", steps=6), stop_in=2)
    succeed(saving(tmp_path / "run", steps=6))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 6)
    passed = {
        x["step"]: x["rows_passed_over"]
        for x in metrics(tmp_path / "run")
        if "rows_passed_over" in x
    }
    assert passed == {3: 10, 4: 1}


def test_an_empty_list_clears_only_the_rows_that_are_not_reached(tmp_path):
    succeed(saving(tmp_path / "run", "--training.skip_rows=3,20", steps=2))
    succeed(saving(tmp_path / "run", "--training.skip_rows=[]"))
    assert [row["row"] for row in shown(tmp_path / "run", 3)] == list(range(17, 25))


def test_a_stop_step_keeps_the_schedule(tmp_path):
    words = ["train", *job(tmp_path / "run", "--checkpoint.enable"), "--job.stop_step=2"]
    assert "Stopped after step 2 by job.stop_step" in succeed(words).out
    assert names(tmp_path / "run") == ["step-2"]
    assert "Raise it, or remove it" in command(*words).err
    succeed(words[:-1])
    train(tmp_path / "unbroken", "--checkpoint.enable")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 3)


def test_cleared_rows_stay_cleared_and_new_data_has_none_of_the_old(tmp_path):
    run, other = tmp_path / "run", write(tmp_path / "other.txt", TEXT.upper().encode())
    succeed(saving(run, "--training.skip_rows=3,20", steps=2))
    succeed(saving(run, "--training.skip_rows=[]"))
    succeed(saving(run, "--checkpoint.load_step=2"))
    assert 20 in [row["row"] for row in shown(run, 3)]
    new = f"--training.dataset_path={other}", "--checkpoint.allow_new_data"
    succeed(saving(run, *new, "--training.skip_rows=1", steps=5))
    assert [row["row"] for row in shown(run, 5)] == [0, *range(2, 9)]
    assert "cannot change" in command("rows", run, "--step=5", "--training.skip_rows=2").err
