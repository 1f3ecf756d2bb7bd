"""Runs that save checkpoints, and ways to interfere with them and to read what they left."""

import contextlib
import itertools
import signal
from unittest import mock

import torch

from tests.support.jobs import metrics
from tests.support.ranks import on_ranks
from tests.support.runs import command, job
from titanlite.checkpoint.dcp import DcpTensors
from titanlite.optim.schedules import learning_rate
from titanlite.parallel.runner import Runner
from titanlite.parallel.shards import local
from titanlite.train import loop


def saving(folder, *more, steps=4):
    """The words of a command that saves every second step, on a schedule of a fixed length."""
    own = ["--checkpoint.enable", "--checkpoint.interval=2", "--checkpoint.keep_latest_k=0"]
    own += [f"--training.steps={steps}", "--lr_scheduler.total_steps=12"]
    return ["train", *job(folder, *own, "--moe.bias_update_rate=0.01", *more)]


@contextlib.contextmanager
def after_backward(action):
    """Call `action(n, runner)` when the nth step from now has its gradients."""
    train, count = Runner.train, itertools.count(1)

    def interfere(runner, microbatches):
        loss = train(runner, microbatches)
        action(next(count), runner)
        return loss

    with mock.patch.object(Runner, "train", interfere):
        yield


def attempt(words, scales=None, stop_in=None, culprit=0):
    """Run the command. On the rank `culprit`, `scales[n]` multiplies norm.weight's gradient in the
    nth step from now, and SIGTERM comes just before the step `stop_in`."""

    def interfere(n, runner):
        if runner.world.rank == culprit and n in (scales or {}):
            local(runner.stages[-1].norm.weight.grad).mul_(scales[n])

    def schedule(*arguments):
        if next(count) == stop_in and torch.distributed.get_rank() == culprit:
            signal.raise_signal(signal.SIGTERM)
        return learning_rate(*arguments)

    count = itertools.count(1)
    with after_backward(interfere), mock.patch.object(loop, "learning_rate", schedule):
        return command(*words)


def succeed(words, ranks=1, **interference):
    each = (
        [attempt(words, **interference)]
        if ranks == 1
        else on_ranks(ranks, attempt, words, **interference)
    )
    assert [said.status for said in each] == [0] * ranks, each[0].err
    return each[0]


def names(run):
    return sorted(path.name for path in (run / "checkpoint").iterdir())


def tensors(run, step):
    stored = DcpTensors(run / f"checkpoint/step-{step}")
    shapes = stored.shapes.items()
    return {name: stored.read(name, tuple(slice(0, n) for n in shape)) for name, shape in shapes}


def history(run, keys=("step", "loss", "grad_norm", "lr", "tokens", "skipped")):
    return [tuple(line[key] for key in keys) for line in metrics(run)]


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(actual[name], tensor), name


def assert_same_run(run, unbroken, step):
    assert history(run) == history(unbroken)[:step]
    assert_same_tensors(tensors(run, step), tensors(unbroken, step))
