"""The scripts that are meant for a GPU, in the forms that run without one."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.interpreter import interpreted
from titanlite.models import FAMILIES

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]


def gpu_check(*words, python=sys.executable):
    return subprocess.run(
        [ROOT / "scripts/gpu_check.sh", *words],
        env=os.environ | {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def results(folder):
    rows = [line.split("|") for line in (folder / "summary.md").read_text().splitlines()[2:]]
    return {row[1].strip(): row[2].strip() for row in rows}


@pytest.mark.slow
def test_gpu_check_runs_on_a_cpu_and_its_output_becomes_a_table(tmp_path):
    done = gpu_check("--seconds", "600", tmp_path, "doctor", "tests", "layer")
    assert done.returncode == 0, [log.read_text()[-2000:] for log in tmp_path.glob("*.log")]
    assert results(tmp_path) == {"doctor": "ok", "tests": "ok", "layer": "ok"}
    table = gpu_check("--table", tmp_path).stdout
    for words in ("| doctor | ok |", "| experts: grouped_mm", "## layer", "tiny shapes"):
        assert words in table


def test_each_part_of_gpu_check_outlives_a_failure_and_a_hang_before_it(tmp_path):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\necho "$*"\ncase "$*" in *doctor*) exit 3 ;; *"-m pytest"*) sleep 60 ;; esac\n'
    )
    python.chmod(0o755)
    folder = tmp_path / "a folder"
    assert gpu_check("--seconds", "2", folder, python=python).returncode == 1
    found = results(folder)
    assert (found.pop("doctor"), found.pop("tests")) == ("FAIL, exit 3", "out of time")
    assert list(found.values()) == ["ok"] * 4
    assert "-m cuda" in (folder / "tests.log").read_text()
    assert f"--out {folder}/bench" in (folder / "step.log").read_text()


@pytest.mark.parametrize("words", [["F", "docter"], ["--seconds", "0", "F"], ["--table", "F"], []])
def test_gpu_check_refuses_a_mistake_before_it_starts(words, tmp_path):
    done = gpu_check(*(tmp_path / word if word == "F" else word for word in words))
    assert (done.returncode, done.stderr[:6]) == (2, "error:")
    assert not list(tmp_path.iterdir())


def _tune(out):
    from benchmarks.__main__ import main
    from benchmarks.parts import tiles

    def first_tile_is_wrong(kernel, grid, arguments, constants):
        if "BK" not in constants or constants["num_stages"] > 1:
            kernel[grid](*arguments, **constants)

    shape = ["--model.name=gpt_oss", "--model.args.dim=32", "--model.args.moe_inter_dim=24"]
    more = ["--model.args.num_experts=2", "--tokens=8", "--candidates=2", f"--out={out}"]
    with (
        mock.patch.object(tiles, "launch_unless_it_spills", first_tile_is_wrong),
        contextlib.redirect_stdout(io.StringIO()) as said,
    ):
        return main(["tiles", *shape, *more]), said.getvalue()


def test_tuning_rejects_a_tile_that_is_fast_and_wrong_and_saves_what_a_run_looks_up(tmp_path):
    from titanlite.ops.triton import launch

    status, said = interpreted(_tune, tmp_path / "tiles.json")
    assert status == 0
    assert said.count("rejected, it is off by") == 6
    table = json.loads((tmp_path / "tiles.json").read_text())
    tuned = table.pop("interpreter")
    assert table == launch.table()
    assert all(sizes[-1] > 1 for entries in tuned.values() for sizes in entries.values())

    from tests.support.binaries import launches

    shape = FAMILIES["gpt_oss"].flavors["tiny"].model_copy(update={"dim": 32, "moe_inter_dim": 24})
    row = {kernel: entries | {"default": None} for kernel, entries in tuned.items()}
    with mock.patch.object(launch, "table", return_value={"sm_80": table["sm_80"] | row}):
        assert launches(shape, "sm_80")["up"][2]["BN"] == tuned["up"]["24x32"][1]
