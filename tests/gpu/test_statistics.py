"""What each layer's statistics cost, by the dry GPU's counts."""

import pytest

from benchmarks.parts.shipped import FOLDER
from benchmarks.parts.statistics import step_costs
from titanlite import load_config

pytestmark = pytest.mark.dry_gpu


def test_they_add_no_wait_and_under_a_hundredth_of_the_bytes():
    words = ["--model.args.n_layers=2", "--training.seq_len=1024", "--compile.no-enable"]
    (without, _), (ordinary, recorded) = (
        step_costs(load_config(FOLDER / "gpt_oss_20b.toml", words + more), 8)
        for more in (["--metrics.layer_stats_freq=0"], [])
    )
    assert ordinary["waits"] == recorded["waits"] == without["waits"] == 1
    moved = 99 * ordinary["moved_gib"] + recorded["moved_gib"]
    assert 1 < moved / (100 * without["moved_gib"]) < 1.01
