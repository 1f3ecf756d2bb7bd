"""Whole runs on several ranks: moving between layouts, disagreeing, lagging and stopping."""

import contextlib
import os
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.jobs import metrics
from tests.support.ranks import on_ranks
from tests.support.runs import TEXT, command, job, train
from titanlite.data.loader import Upcoming
from titanlite.nn.attention import GroupedQueryAttention
from titanlite.nn.decoder import Output
from titanlite.runtime.process_group import RankInfo, slurm_address
from titanlite.tools import train as train_command
from titanlite.train.batches import BatchSource


@pytest.fixture
def run(tmp_path):
    job(tmp_path / "run")  # Writes the text before any rank looks for it.
    return tmp_path / "run"


def losses(folder):
    return [line["loss"] for line in metrics(folder)]


def degree(number):
    return f"--parallelism.expert_parallel_degree={number}"


@pytest.mark.slow
def test_checkpoints_move_between_expert_degrees(run):
    words = ["--training.steps=5", "--checkpoint.enable", "--checkpoint.interval=1"]
    words.append("--checkpoint.keep_latest_k=0")
    train(run, *words, family="deepseek_v3")
    unbroken = metrics(run)
    replicated = "--parallelism.data_parallel_replicate_degree=2"
    moves = [(4, [degree(4)]), (4, [degree(2)]), (4, [degree(2), replicated]), (1, [])]
    for step, (ranks, layout) in enumerate(moves, 1):
        load = f"--checkpoint.load_step={step}"
        on_ranks(ranks, train, run, *words, *layout, load, family="deepseek_v3")
        assert metrics(run)[step]["step_s"] != unbroken[step]["step_s"]
        for key in ("loss", "grad_norm"):
            expected = pytest.approx([line[key] for line in unbroken], rel=1e-5)
            assert [line[key] for line in metrics(run)] == expected


def train_with_rank_2_differing(run, what):
    words, odd = job(run, "--training.dataset_path=text.txt"), dist.get_rank() == 2
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            contextlib.chdir(run.parent / ("odd" if odd and what == "data" else ""))
        )
        if odd and what == "config":
            words.append("--optimizer.lr=0.5")
        if odd and what == "version":
            older = train_command.versions() | {"torch": "1.0"}
            stack.enter_context(mock.patch.object(train_command, "versions", lambda: older))
        return command("train", *words)


@pytest.mark.parametrize(
    ("what", "expected"),
    [("config", "optimizer.lr = 0.5"), ("data", "data (sources)"), ("version", "torch = '1.0'")],
)
def test_a_rank_that_disagrees_is_named_before_the_first_step(run, what, expected):
    (run.parent / "odd").mkdir()
    (run.parent / "odd/text.txt").write_text(TEXT.replace("7", "8"))
    for status, _, err in on_ranks(4, train_with_rank_2_differing, run, what):
        assert status == 2
        assert "error: rank 2 on " in err and expected in err, err
    assert not (run / "metrics.jsonl").exists()


def train_with_rank_1_slow(run, slow_parts, *more):
    def slowed(forward, seconds):
        def wrapper(*args):
            time.sleep(seconds * (dist.get_rank() == 1))
            return forward(*args)

        return wrapper

    def on_demand(read, steps, pin):
        """Reading ahead would hide a slow loader behind a step that happens to take longer."""
        return contextlib.nullcontext(Upcoming((read(step), None) for step in steps))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("titanlite.train.loop.prefetched", on_demand))
        for owner, name in slow_parts:
            stack.enter_context(mock.patch.object(owner, name, slowed(getattr(owner, name), 0.3)))
        train(run, *more)


@pytest.mark.parametrize(
    ("part", "experts"),
    [
        ((GroupedQueryAttention, "forward"), 1),
        ((Output, "forward"), 2),
        ((BatchSource, "batch"), 2),
    ],
)
def test_metrics_name_the_slowest_rank(run, part, experts):
    on_ranks(2, train_with_rank_1_slow, run, [part], degree(experts), "--training.steps=3")
    line = metrics(run)[1]  # Each step waits for the next one's rows, so the last reads none.
    assert line["slowest_rank"] == 1 and line["slowest_rank_lag_s"] > 0


def train_with_a_signal_to_rank_1(run):
    def batch(feed, step):
        if dist.get_rank() == 1 and step == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
        return original(feed, step)

    original = BatchSource.batch
    with mock.patch.object(BatchSource, "batch", batch):
        train(run, "--training.steps=100", "--checkpoint.enable", degree(2))


def test_a_signal_to_one_rank_stops_and_saves_all_at_the_same_step(run):
    on_ranks(2, train_with_a_signal_to_rank_1, run)
    last = metrics(run)[-1]["step"]
    assert last < 100 and (run / f"checkpoint/step-{last}").is_dir()


def test_no_rank_runs_out_of_data_before_the_others(run):
    (run.parent / "text.txt").write_text(TEXT[:90])  # Five rows: fewer than one step takes.
    (run.parent / "held.txt").write_text(TEXT[-40:])  # Fewer rows than ranks.
    held_out = [f"--validation.dataset_path={run.parent}/held.txt", "--validation.seq_len=16"]
    words = ["--training.holdout=0", "--validation.enable", *held_out]
    on_ranks(4, train, run, *words, degree(4))
    train(run.parent / "alone", *words)
    assert losses(run) == pytest.approx(losses(run.parent / "alone"), rel=1e-5)
    ours, alone = (metrics(each)[-1]["validation_loss"] for each in (run, run.parent / "alone"))
    assert ours == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu7", "gpu7"), ("a,b", "a"), ("gpu-[007-012,020],x", "gpu-007"), ("r[1,3]n[4-5]", "r1n4")],
)
def test_slurms_variables_give_a_rank_its_place_and_the_first_node(nodes, first):
    slurm = {"STEP_NODELIST": nodes, "JOB_ID": "123456", "STEP_NUM_NODES": "2"}
    slurm |= {"STEP_NUM_TASKS": "16", "PROCID": "11", "LOCALID": "3"}
    with mock.patch.dict(os.environ, {f"SLURM_{k}": v for k, v in slurm.items()}, clear=True):
        assert RankInfo.from_environment() == RankInfo(
            rank=11, ranks=16, local_rank=3, local_ranks=8
        )
        assert slurm_address() == (first, "23456")
