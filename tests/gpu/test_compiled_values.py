import pytest

from titanlite import load_config
from titanlite.parallel.layout import Layout
from titanlite.parallel.mesh import World
from titanlite.runtime.device import determinism
from titanlite.runtime.process_group import RankInfo, process_group
from titanlite.tools.doctor import compiled_problem


@pytest.mark.cuda
@pytest.mark.parametrize(
    "family",
    [
        "gpt_oss",
        *(
            pytest.param(f, marks=pytest.mark.full_size)
            for f in ("llama3", "deepseek_v3", "qwen3", "qwen3_5", "olmoe", "glm4_moe")
        ),
    ],
)
def test_inductors_gradients_equal_eager_ones(family):
    config = load_config(None, ["--debug.deterministic"])
    with determinism(config.debug), process_group(RankInfo(), config.comm):
        assert compiled_problem(family, World(Layout(), RankInfo().device)) is None
