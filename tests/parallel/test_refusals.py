"""Layouts that cannot run are refused before any process group starts, with a way out."""

import itertools
import os
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.jobs import flags
from tests.support.layouts import P, options
from tests.support.runs import command, job
from tests.support.saves import succeed
from titanlite import load_config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.parallel.layout import plan_batching, plan_layout

SCHEDULES = ["InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV", "GPipe", "LoopedBFS"]
REFUSED = [
    *(f"pipeline_parallel_schedule={name}" for name in SCHEDULES),
    "pipeline_parallel_schedule_csv=my.csv",
    "pipeline_parallel_split_points=layers.1",
    "expert_tensor_parallel_degree=2",
]


def refusal(words, ranks):
    with (
        mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=str(ranks)),
        mock.patch.object(dist, "init_process_group", side_effect=AssertionError("too late")),
    ):
        said = command("train", *words)
    assert said.status == 2
    return said.err


def suggestions(message):
    return [line.split("#")[0].split() for line in message.splitlines() if "  # " in line]


@pytest.mark.parametrize("setting", REFUSED)
def test_a_torchtitan_setting_that_is_not_built_is_refused_by_name(tmp_path, setting):
    message = refusal(job(tmp_path / "run", *options("pipeline"), P + setting), 2)
    key, value = setting.split("=")
    assert f"parallelism.{key}" in message
    if key == "pipeline_parallel_schedule":
        assert f'"{value}"' in message and '"Interleaved1F1B"' in message
        assert ("twice" in message) == (value not in ("GPipe", "LoopedBFS"))


@pytest.mark.parametrize(
    ("ranks", "names", "more", "fault"),
    [
        (
            4,
            "",
            f"{P}tensor_parallel_degree=4",
            "= 4 does not divide the model's 2 key-value heads",
        ),
        (8, "tensor context4", "", "context_parallel_degree = 4 does not divide the 2 heads"),
        (2, "tensor", "--model.args.hidden_dim=33", "does not divide the feed-forwards' widths"),
        (4, "tensor context", "--training.seq_len=7", "= 2 does not divide training.seq_len = 7"),
        (4, "tensor context", "--training.seq_len=6", "does not divide the 3 tokens"),
        (2, "context", "--validation.enable --validation.seq_len=7", "validation.seq_len = 7"),
        (2, "tensor context", "", "needs 4 ranks, and there are 2"),
        (2, "pipeline interleaved", "", "makes 4 stages, and the model has 2 layers"),
        (2, "pipeline", "--training.local_batch_size=1", "cannot fill 2 pipeline ranks"),
        (3, "tensor", "", "No layout of 3 ranks"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_reason(tmp_path, ranks, names, more, fault):
    words = job(tmp_path / "run", *options(names), *more.split(), family="llama3")
    assert fault in refusal(words, ranks)


def plan(words, ranks):
    config = load_config(None, words)
    plan_batching(config, plan_layout(config, resolve(config)[1], ranks))


@pytest.mark.parametrize(
    "more",
    [
        "--training.global_batch_size=2",
        "--training.local_batch_size=1",
        f"{P}pipeline_parallel_schedule=Interleaved1F1B",
        f"{P}pipeline_parallel_schedule=GPipe",
    ],
)
def test_every_suggested_layout_is_accepted_with_the_same_batch(more):
    checked = 0
    for ranks, kind in itertools.product((4, 8), ("tensor", "context", "pipeline", "expert")):
        words = flags("gpt_oss", more, f"{P}{kind}_parallel_degree=3")
        with pytest.raises(UserError) as refused:
            plan(words, ranks)
        for suggestion in suggestions(str(refused.value)):
            plan(words + suggestion, ranks)
            checked += 1
    assert checked >= 12


def test_the_nearest_layout_trains(tmp_path):
    words = job(tmp_path / "run", f"{P}tensor_parallel_degree=4", "--training.steps=1")
    nearest = suggestions(refusal(words, 4))[0]
    assert nearest == options("tensor")
    succeed(["train", *words, *nearest], 4)
