"""No side channel ends a run, and what does end one between steps saves first."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from tests.support.ranks import on_ranks
from tests.support.runs import command, scalars
from tests.support.saves import after_backward, assert_same_run, history, names, saving, succeed
from titanlite.data.corpus import Corpus
from titanlite.data.held_out import HeldOut
from titanlite.errors import UserError
from titanlite.metrics.appended import AppendedFile
from titanlite.runtime.signals import stop_signals
from titanlite.train.callbacks import Callbacks
from titanlite.train.faults import Faults

FULL = OSError(errno.ENOSPC, "No space left on device")
STEPS = 6


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    succeed(saving(folder, steps=STEPS))
    return folder


def disk_full_from(first, until=10**9):
    """From that step on, a record's write stops part of the way through."""
    now, write = [0], AppendedFile._write

    def torn(self):
        write(self)
        if first <= now[0] < until:
            os.truncate(self.path, self.whole_bytes + 5)
            raise FULL

    return mock.patch.object(AppendedFile, "_write", torn), after_backward(
        lambda step, _: now.__setitem__(0, step)
    )


def test_records_catch_up_when_their_disk_has_room_again(tmp_path, unbroken):
    run, more = tmp_path / "run", ["--metrics.enable_tensorboard", "--metrics.log_freq=1"]
    full, counting = disk_full_from(2, until=5)
    with full, counting:
        said = command(*saving(run, *more, steps=STEPS))
    assert said.status == 0
    assert said.err.count("metrics.jsonl: No space left on device. The run goes on") == 1
    assert_same_run(run, unbroken, STEPS)
    assert list(scalars(run / "tb")["lr"]) == list(range(1, STEPS + 1))


@pytest.mark.parametrize("steps", [4, STEPS])
def test_records_that_never_got_room_are_completed_from_the_checkpoint(tmp_path, unbroken, steps):
    run = tmp_path / "run"
    full, counting = disk_full_from(2)
    with full, counting:
        assert command(*saving(run, steps=steps)).status == 0
    assert len(history(run)) == 1
    for _ in range(2):
        succeed(saving(run, steps=STEPS))
    assert_same_run(run, unbroken, STEPS)
    assert (run / "gradients.jsonl").read_bytes() == (unbroken / "gradients.jsonl").read_bytes()


def test_a_dashboard_or_a_trace_that_fails_costs_only_a_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    wandb.init.return_value.log.side_effect = ConnectionError("the network is down")
    (run := tmp_path / "run").mkdir()
    (run / "profile_traces").touch()
    more = "--metrics.enable_wandb", "--profiling.enable_profiling", "--profiling.profile_freq=4"
    said = succeed(saving(run, *more))
    assert said.err.count("the network is down") == 1
    assert "Cannot write" in said.err and "trace.json" in said.err


def test_a_deleted_cache_changes_nothing(tmp_path, unbroken):
    run, cache = tmp_path / "run", tmp_path / "cache"
    with after_backward(lambda step, _: step == 1 and shutil.rmtree(cache)):
        said = command(*saving(run, f"--training.data_cache={cache}", steps=STEPS))
    assert said.status == 0, said.err
    assert_same_run(run, unbroken, STEPS)


FAULTS = {
    "rows": (Corpus, "rows", 4, UserError("cannot read the corpus.")),
    "validation": (HeldOut, "microbatch", 2, UserError("cannot read the corpus.")),
    "a bug": (Corpus, "rows", 4, KeyError("cannot read the corpus")),
}


def _with_a_fault_on_rank_1(words, fault):
    owner, method, failing_call, error = FAULTS[fault]
    original, calls = getattr(owner, method), []

    def faulty(*args):
        calls.append(args)
        if len(calls) == failing_call and os.environ["RANK"] == "1":
            raise error
        return original(*args)

    with mock.patch.object(owner, method, faulty):
        try:
            return command(*words)[::2]
        except KeyError as bug:
            return 1, str(bug)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_on_one_rank_between_steps_saves_on_all_before_it_ends_the_run(tmp_path, fault):
    run = tmp_path / "run"
    more = ["--checkpoint.interval=100", "--validation.enable", "--validation.freq=3"]
    words = saving(run, *more, "--validation.steps=1", steps=STEPS)
    for status, said in on_ranks(2, _with_a_fault_on_rank_1, words, fault):
        assert status and "cannot read the corpus" in said
    assert names(run) == ["step-3"]
    succeed(words, ranks=2)
    assert [step for step, *_ in history(run)] == list(range(1, STEPS + 1))


def test_a_callback_that_fails_before_a_save_does_not_prevent_it(tmp_path):
    def create(self):
        self.by_name = {"log": mock.Mock(state_dict=dict, on_save=mock.Mock(side_effect=FULL))}

    with mock.patch.object(Callbacks, "create", create), pytest.raises(OSError, match="No space"):
        command(*saving(tmp_path / "run"))
    assert names(tmp_path / "run") == ["step-2"]


@pytest.mark.parametrize("output", ["a closed pipe", pytest.param("full", marks=pytest.mark.slow)])
def test_a_run_outlives_its_output(tmp_path, unbroken, output):
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "titanlite", *saving(tmp_path / "run", steps=STEPS)]
    with open("/dev/full" if output == "full" else writing, "w") as stream:
        done = subprocess.run(
            words, cwd=Path(__file__).parents[2], stdout=stream, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("cannot write to standard output") == 1
    assert history(tmp_path / "run", ["step"]) == history(unbroken, ["step"])


def test_a_hangup_stops_a_run_unless_it_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert signal.SIGHUP not in stop_signals()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        assert signal.SIGHUP in stop_signals()
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_failed_rank_does_not_wait_for_ever_for_ranks_that_wait_for_it():
    never = threading.Event()
    world = mock.Mock(gather=lambda _: never.wait() and [])
    with pytest.raises(KeyError), Faults(world, patience_s=0.01).catching():
        raise KeyError("a callback's bug")
    never.set()
