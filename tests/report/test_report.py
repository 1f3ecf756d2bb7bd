import json
import math
import shutil

import pytest

from tests.support.recorded_runs import write_run
from tests.support.runs import TEXT, command
from tests.support.saves import saving, succeed
from tests.tools.test_rows import FIRST_RELEASE

FLAT = [2.0] * 20


def report(*words):
    said = command("report", *words, "--json")
    assert said.status == 0, said.err
    return json.loads(said.out)


def sweep(folder, **groups):
    for name, losses in groups.items():
        for seed, loss in enumerate(losses):
            settings = {
                "optimizer.name": name,
                "debug.seed": seed,
                "job.description": f"{name} {seed}",
            }
            write_run(folder / f"{name}-{seed}", FLAT, settings, validation=loss)


def test_runs_are_grouped_by_all_but_their_seed_and_gaps_are_judged_by_students_interval(tmp_path):
    sweep(tmp_path, a=[2.0, 2.1, 2.2], b=[2.2, 2.3, 2.4], c=[1.7, 1.8, 1.9], d=[2.5])
    found = report(tmp_path)
    assert found["settings_that_differ"] == ["optimizer.name"]
    a, b, c, d = found["groups"]
    assert (a["seeds"], a["tokens"], a["tokens_per_s"], a["peak_memory_gib"]) == (
        [0, 1, 2],
        2000,
        200,
        5,
    )
    spread = a["metrics"]["validation_loss"]
    assert (spread["mean"], spread["deviation"]) == pytest.approx((2.1, 0.1))
    # With 4 degrees of freedom the bound is 2.776, and with the 6 of all groups it is 2.447.
    assert (b["gap"]["gap"], b["gap"]["noise"]) == pytest.approx(
        (0.2, 2.776 * 0.1 * math.sqrt(2 / 3))
    )
    assert d["gap"]["noise"] == pytest.approx(2.447 * 0.1 * math.sqrt(4 / 3))
    assert [g["gap"]["verdict"] for g in (b, c, d)] == [
        "within the seeds' noise",
        "better",
        "worse",
    ]
    assert (
        report(tmp_path, "--baseline", tmp_path / "c-1")["groups"][1]["gap"]["verdict"] == "worse"
    )
    text = command("report", tmp_path).out
    assert "optimizer.name=b" in text and "2.3000 +- 0.1000" in text
    assert "noise unknown" in command("report", tmp_path / "a-0", tmp_path / "d-0").out


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"facts": {"data_fingerprint": "other"}}, "other data"),
        ({"settings": {"training.phases": [{"start_step": 5, "weights": [1, 2]}]}}, "other data"),
        ({"facts": {"tokenizer_fingerprint": "other"}}, "another tokenizer"),
        ({"losses": FLAT * 2}, "4,000 tokens against 2,000"),
        (
            {"settings": {"optimizer.lr": 1.0, "validation.dataset_path": "x"}},
            "other validation text",
        ),
    ],
)
def test_runs_that_cannot_be_compared_are_said_to_be_so(changes, why, tmp_path):
    write_run(tmp_path / "a", FLAT, validation=2.0)
    write_run(tmp_path / "b", **{"losses": FLAT, "validation": 1.0} | changes)
    assert report(tmp_path)["groups"][1]["gap"]["verdict"] == f"not comparable: {why}"


def test_a_stale_validation_a_diverged_seed_and_a_changed_resume_are_not_passed_over(tmp_path):
    for name, (loss, early) in {"a": (2.0, 5.0), "b": (3.0, 4.0)}.items():
        settings = {"training.steps": 99, "optimizer.name": name}
        write_run(
            tmp_path / "stale" / name, [loss] * 20, settings, more={1: {"validation_loss": early}}
        )
    gap = report(tmp_path / "stale")["groups"][1]["gap"]
    assert (gap["metric"], gap["gap"]) == ("loss", 1)
    write_run(tmp_path / "stale/step-1", [3.0, None], settings | {"debug.seed": 1})
    assert "a seed has diverged" in command("report", tmp_path / "stale").out

    succeed(saving(tmp_path / "resumed", "--optimizer.lr=0.5", steps=2))
    for name, seed in ("resumed", 1), ("plain", 2):
        succeed(saving(tmp_path / name, f"--debug.seed={seed}"))
    resumed, _ = report(tmp_path / "resumed", tmp_path / "plain")["groups"]
    assert resumed["settings"]["resumed_with"] == "at step 3, optimizer.lr was 0.5 and is 0.003"


def test_a_running_run_and_a_repeated_seed_stay_out_of_the_figures(tmp_path):
    write_run(tmp_path / "a", FLAT)
    write_run(tmp_path / "again", [9.0] * 20)
    running = write_run(tmp_path / "b", [9.0] * 5, {"training.steps": 20, "debug.seed": 1})
    with (running / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    (write_run(tmp_path / "c", FLAT) / "metrics.jsonl").unlink()
    found = report(tmp_path)
    assert found["groups"][0]["metrics"]["loss"]["values"] == [2.0]
    assert [run["step"] for run in found["runs"]] == [20, 20, 5]
    for words in ("c has not taken a step", "it is at step 5", "it has the seed of"):
        assert words in " ".join(found["notes"])
    assert "5, unfinished" in command("report", running).out


def test_a_file_as_people_save_it_is_read_alike_and_a_broken_line_is_named(tmp_path):
    file = write_run(tmp_path / "a", FLAT, validation=1.5) / "metrics.jsonl"
    expected, clean = report(tmp_path), file.read_bytes()
    file.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n").rstrip())
    assert report(tmp_path) == expected
    file.write_bytes(clean.replace(b'"step": 7,', b'"step": 7'))
    assert "metrics.jsonl, line 7" in command("report", tmp_path).err
    file.write_bytes(clean * 2)
    assert "step 1 twice" in command("report", tmp_path).err
    assert "nor has a folder in it" in command("report", tmp_path / "none").err


def test_a_real_spike_is_listed_with_its_source_layer_and_row_beside_the_runs_marks(tmp_path):
    (tmp_path / "text.txt").write_text("ab" * 4000)
    (tmp_path / "odd.txt").write_text(TEXT)
    sources = f"{{dataset_path='{tmp_path}/text.txt',weight=319}},{{name='odd',dataset_path='{tmp_path}/odd.txt'}}"
    more = [
        "--training.dataset_path=None",
        f"--training.sources=[{sources}]",
        "--optimizer.lr=0.01",
    ]
    more += ["--lr_scheduler.total_steps=50", "--checkpoint.interval=99", "--training.skip_rows=20"]
    words = saving(
        tmp_path / "run", *more, "--training.phases=[{start_step=44,seq_len=8}]", steps=45
    )
    succeed(words, stop_in=5, scales={3: math.nan})
    succeed(words)
    (run,) = report(tmp_path / "run")["runs"]
    assert run["marks"] == {"skipped": [3], "resumed": [6], "phase": [44], "passed_over": [3]}
    skipped, spike = run["spikes"][0], max(run["spikes"][1:], key=lambda each: each["loss"])
    assert (skipped["step"], skipped["layer"], skipped["ratio"]) == (3, "output", None)
    (row,) = (
        json.loads(line)
        for line in command(
            "rows", tmp_path / "run", f"--step={spike['step']}", "--json"
        ).out.splitlines()
        if '"source": 1' in line
    )
    assert (spike["source"], spike["worst_rows"][0]["row"]) == ("odd", row["row"])
    assert spike["statistic"] == "grad_norm" and spike["ratio"] > 3


def test_the_first_releases_runs_are_reported(tmp_path):
    runs = shutil.copytree(FIRST_RELEASE / "runs", tmp_path / "runs")
    found = report(runs, "--html", tmp_path / "a.html")
    last = [
        json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        for run in sorted(runs.iterdir())
    ]
    values = [v for group in found["groups"] for v in group["metrics"]["validation_loss"]["values"]]
    assert values == [line["validation_loss"] for line in last]
    assert found["runs"][0]["marks"]["resumed"] == [4]
