import re
from pathlib import Path

import pytest

from scripts.check_plan import CASES, compare
from titanlite import load_config
from titanlite.models import resolve
from titanlite.parallel.layout import plan_layout
from titanlite.tools.plan.cards import CARDS, Card
from titanlite.tools.plan.estimate import CPU, estimate

CONFIGS = sorted((Path(__file__).parents[2] / "train_configs").glob("*.toml"))


@pytest.mark.parametrize("case", CASES)
def test_a_plan_predicts_the_peak_within_5_percent_and_the_bytes_sent_exactly(case):
    found = compare(case)
    assert found.planned_peak == pytest.approx(found.measured_peak, rel=0.05)
    assert found.planned_sent == found.counted_sent
    assert (found.counted_sent > 0) == (case.split("-")[1] != "1")


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_fits_the_hardware_in_its_header(path):
    gpus, name = re.search(r"Hardware: (\d+) x (\w+)$", path.read_text().split("\n")[0]).groups()
    config = load_config(path, [])
    card = Card(CPU, 2, 1, 1, 1) if name == CPU else CARDS[name]
    plan = estimate(config, plan_layout(config, resolve(config.model)[1], int(gpus)), card)
    assert plan.fits, plan.memory
