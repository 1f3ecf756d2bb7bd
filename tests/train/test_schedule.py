import pytest

from titanlite.config.schema import LrScheduler
from titanlite.optim.schedules import lr_factor


# Worked out from torchtitan 0.2.2, whose decay begins at the peak and stops one step short of 0.
@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"decay_type": "sqrt"}, [0.5, 1, 1, 0.5, 0.292893, 0.133975]),
        ({"decay_type": "cosine"}, [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ({"min_lr_factor": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"decay_ratio": 0.5}, [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"decay_ratio": 0.0}, [0.5, 1, 1, 1, 1, 1]),
        ({"decay_ratio": 1.0}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 0}, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ({"warmup_steps": 200}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
        ({"total_steps": 12}, [0.5, 1, 1, 0.9, 0.8, 0.7]),
    ],
)
def test_the_schedule_is_torchtitans(settings, factors):
    config = LrScheduler(**{"warmup_steps": 2} | settings)
    assert [lr_factor(config, 6, step) for step in range(1, 7)] == pytest.approx(factors, abs=1e-6)
