"""What happens when compile.enable is unset. A resumed run stands in for a GPU's default."""

import json
import tomllib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.jobs import metrics
from tests.support.ranks import on_ranks
from tests.support.runs import command, job, train
from titanlite import load_config
from titanlite.errors import RunFailure
from titanlite.nn.feed_forward import FeedForward
from titanlite.ops import compiler
from titanlite.parallel.layout import Layout
from titanlite.parallel.mesh import World
from titanlite.runtime.watchdog import Watchdog
from titanlite.torch_private import is_compile_error
from titanlite.train import compile_default
from titanlite.transforms.compile import BlockCompiler

SMALL = ["--model.args.n_layers=1", "--checkpoint.enable", "--lr_scheduler.total_steps=3"]
SMALL += ["--compile.backend=eager"]
EXACT = "--parallelism.expert_parallel_degree=2 --parallelism.expert_dispatch=exact"


def default_on_a_gpu(words, trial, monkeypatch):
    monkeypatch.setattr(compile_default, "trial_failure", lambda *_: trial)
    world = mock.Mock(device=torch.device("cuda"), gather=lambda value: [None, value])
    with mock.patch.object(compile_default.log, "warning") as warn:
        compiled = compile_default.is_compiled(load_config(None, words.split()), world, None)
    return compiled, "".join(call.args[0] % call.args[1:] for call in warn.call_args_list)


@pytest.mark.parametrize(
    ("words", "trial", "reason"),
    [
        ("--compile.backend=eager", None, ""),
        ("--compile.backend=eager", "no Python.h", "on rank 1: no Python.h"),
        ("--compile.backend=inducter", None, "Did you mean inductor?"),
        (f"{EXACT} --compile.backend=eager", None, ""),
    ],
)
def test_a_gpu_job_is_compiled_or_says_why_not(words, trial, reason, monkeypatch):
    compiled, warning = default_on_a_gpu(words, trial, monkeypatch)
    assert compiled == (not reason) == (not warning)
    assert reason in warning


def test_a_trial_notices_that_compiling_is_switched_off():
    cpu = torch.device("cpu")
    assert compile_default.trial_failure("eager", cpu) is None
    with torch.compiler.set_stance("force_eager"):
        assert compile_default.trial_failure("eager", cpu)


def setting(run):
    return tomllib.loads((run / "config.toml").read_text())["compile"]["enable"]


@pytest.mark.parametrize("compiled", [True, False])
def test_a_resume_keeps_its_runs_setting(compiled, tmp_path):
    run = tmp_path / "run"
    train(run, *SMALL, f"--compile.enable={compiled}", "--training.steps=1", family="llama3")
    said = train(run, *SMALL, family="llama3")
    assert setting(run) == compiled
    assert "compile.enable was" not in said.err


def test_a_block_that_cannot_be_compiled_ends_only_a_job_that_asked(tmp_path, monkeypatch):
    train(tmp_path / "eager", *SMALL, family="llama3")
    train(tmp_path / "run", *SMALL, "--compile.enable", "--training.steps=1", family="llama3")
    forward = FeedForward.forward

    def with_a_graph_break(*args):
        torch._dynamo.graph_break()
        return forward(*args)

    monkeypatch.setattr(FeedForward, "forward", with_a_graph_break)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        command("train", *job(tmp_path / "run", *SMALL, "--compile.enable", family="llama3"))
    said = train(tmp_path / "run", *SMALL, family="llama3")
    assert said.err.count("The blocks run eagerly") == 1
    assert json.loads((tmp_path / "run/run.json").read_text())["blocks_failed_to_compile"]
    assert load_config(tmp_path / "run/config.toml").compile.enable is None
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in ("run", "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_launch_that_cannot_compile_leaves_the_run_compiled(tmp_path):
    run = tmp_path / "run"
    train(run, *SMALL, "--compile.enable", "--training.steps=1", family="llama3")
    with mock.patch.object(compile_default, "trial_failure", return_value="the cache is full."):
        assert "runs eagerly" in train(run, *SMALL, "--training.steps=2", family="llama3").err
    assert "Compiled: model and loss" in train(run, *SMALL, family="llama3").out


def test_errors_of_any_class_are_told_apart_by_whether_anything_ran(monkeypatch):
    def error_of(function, x):
        with pytest.raises(Exception) as raised:
            compiler.compiled(function, "eager")(x)
        return raised.value

    varying = torch.ones(3)
    torch._dynamo.mark_dynamic(varying, 0)
    assert is_compile_error(error_of(lambda x: sum(x[i] for i in range(len(x))), varying))
    assert not is_compile_error(error_of(lambda i: torch.ones(2)[i], torch.tensor([5])))
    monkeypatch.setattr(compiler, "MOST_VARIANTS", 0)
    assert is_compile_error(error_of(lambda x: x + 1, torch.ones(3)))


def give_up_on(ranks):
    world = World(Layout(shard=2), torch.device("cpu"))
    blocks = BlockCompiler("eager", True, world.rank, lambda: world.whole_stage_reaches("eager", 2))
    if dist.get_rank() in ranks:
        blocks._give_up(RuntimeError("the disk is full"))
    return blocks.has_given_up


def test_ranks_turn_eager_together_or_not_at_all():
    assert on_ranks(2, give_up_on, [0, 1]) == [True, True]
    with pytest.raises(RunFailure, match=r"on rank 1 and not on others: .* the disk is full"):
        on_ranks(2, give_up_on, [1])


def test_the_step_that_compiles_gets_more_time_than_the_first_step_alone(tmp_path, monkeypatch):
    timeouts, set_timeout = [], Watchdog.set_timeout
    monkeypatch.setattr(
        Watchdog, "set_timeout", lambda *a: timeouts.append(a[1]) or set_timeout(*a)
    )
    train(tmp_path / "run", *SMALL, "--compile.enable", family="llama3")
    assert timeouts == [300, 300 + 600, 100]
