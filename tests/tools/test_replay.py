"""`titanlite replay`. It starts its ranks through the launcher, so each case takes seconds."""

import json
import shutil

import pytest

from tests.support.runs import command
from tests.support.saves import saving, succeed
from tests.tools.test_rows import FIRST_RELEASE
from titanlite.files import sha256

pytestmark = pytest.mark.slow


def contents(folder):
    return {file: sha256(file) for file in folder.rglob("*") if file.is_file()}


def test_it_meets_a_runs_bits_on_other_ranks_and_leaves_it_alone(tmp_path, monkeypatch):
    run, more = tmp_path / "run", ["--debug.layout_invariant", "--training.local_batch_size=2"]
    more += ["--parallelism.pipeline_parallel_degree=2", "--lr_scheduler.total_steps=None"]
    more += ["--training.skip_rows=26-30", "--training.global_batch_size=12"]
    succeed(
        saving(
            run,
            *more,
            "--training.local_batch_size=4",
            "--parallelism.pipeline_parallel_microbatch_size=2",
            steps=6,
        ),
        ranks=2,
    )
    before = contents(run)
    monkeypatch.setenv("NGPU", "3")
    said = command("replay", run, "--steps=4-5", "--out", tmp_path / "again")
    assert said.status == 0 and "bit for bit" in said.out
    lines = [json.loads(x) for x in (tmp_path / "again/layers.jsonl").read_text().splitlines()]
    assert [(line["step"], len(line["row_losses"])) for line in lines] == [
        (3, 12),
        (4, 12),
        (5, 12),
    ]
    assert all(line["layers"]["0"]["update_norm"] > 0 for line in lines)
    assert contents(run) == before


def test_with_no_checkpoint_it_starts_over_and_says_where_it_misses(tmp_path):
    succeed(saving(tmp_path / "run", "--checkpoint.no-enable"))
    said = command(
        "replay", tmp_path / "run", "--steps=1-3", "--out", tmp_path / "again", "--optimizer.lr=0.1"
    )
    assert said.status == 1 and "does not meet" in said.out and "from step 2" in said.out
    failed = "--steps=1", "--out", tmp_path / "again", "--training.dataset_path=absent"
    assert command("replay", tmp_path / "run", *failed)[:2] == (2, "")
    assert "has no step 5" in command("replay", tmp_path / "run", "--steps=4-5").err
    assert (
        "holds other files"
        in command("replay", tmp_path / "run", "--steps=4", "--out", tmp_path / "run").err
    )


def test_it_replays_the_first_releases_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE, tmp_path / "old"))
    said = command(
        "replay", "runs/seed-2", "--steps=2-6", "--rtol=1e-5", "--out", tmp_path / "again"
    )
    assert said.status == 0, said
