import pytest

from benchmarks.parts.plan import CASES, compare
from tests.support.shipped import CONFIGS, hardware, plan_of
from titanlite import load_config

# tests/gpu/test_shipped.py plans the larger ones too.
ONE_NODE = [path for path in CONFIGS if hardware(path)[0] <= 8]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_plan_predicts_the_peak_within_5_percent_and_the_bytes_sent_exactly(case):
    found = compare(case)
    assert found.planned_peak == pytest.approx(found.measured_peak, rel=0.05)
    assert found.planned_sent == found.counted_sent
    assert (found.counted_sent > 0) == (case.split("-")[1] != "1")


@pytest.mark.slow
@pytest.mark.parametrize("path", ONE_NODE, ids=lambda path: path.stem)
def test_a_shipped_config_fits_the_hardware_in_its_header(path):
    plan = plan_of(load_config(path, []), *hardware(path))
    assert plan.fits and plan.replay_fits, plan.memory
