"""No side channel ends a run, and what does end one between steps saves first."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from tests.support.ranks import on_ranks
from tests.support.runs import command, scalars
from tests.support.saves import after_backward, assert_same_run, history, names, saving, succeed
from titanlite import locks
from titanlite.data import manifest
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
    more = ["--metrics.enable_tensorboard", "--metrics.log_freq=1"]
    with full, counting:
        assert command(*saving(run, *more, steps=steps)).status == 0
    assert len(history(run)) == 1
    sizes = []
    for _ in range(2):
        succeed(saving(run, *more, steps=STEPS))
        sizes.append([file.stat().st_size for file in sorted((run / "tb").iterdir())])
    assert list(scalars(run / "tb")["lr"]) == list(range(1, STEPS + 1))
    assert sizes[0] == sizes[1]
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


@pytest.mark.parametrize("deleted", ["while it is made", "a shard"])
def test_a_cache_that_has_lost_files_is_made_again(tmp_path, unbroken, deleted):
    run, cache = tmp_path / "run", tmp_path / "cache"
    words, write = saving(run, f"--training.data_cache={cache}", steps=2), manifest.write

    def delete_and_write(*args):
        patch.stop()
        shutil.rmtree(cache)
        write(*args)

    if deleted == "a shard":
        succeed([*words, "--training.steps=1"])
        next(cache.glob("*/shard-*")).unlink()
    else:
        (patch := mock.patch.object(manifest, "write", delete_and_write)).start()
    assert "so it was made again" in succeed(words).err
    assert_same_run(run, unbroken, 2)


def test_a_config_is_not_taken_for_the_users_because_run_json_had_no_room(tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / f".run.json.{os.getpid()}").symlink_to("/dev/full")
    said = command(*saving(run, steps=1))
    assert said.status == 1 and "No space left on device" in said.err
    succeed(saving(run, steps=1))
    assert [file.name for file in run.glob("config*")] == ["config.toml"]


def test_a_signal_while_the_run_folder_is_rearranged_waits_for_a_save(tmp_path):
    def interrupted(*_):
        signal.raise_signal(signal.SIGINT)

    with mock.patch("titanlite.metrics.earlier.set_aside", interrupted):
        assert "Stopped after step 1 by a signal" in succeed(saving(tmp_path / "run")).out


def _with_a_lost_peer(words):
    lost = RuntimeError("[gloo/transport/tcp/pair.cc:537] Connection reset by peer. This is")
    with (
        mock.patch("titanlite.tools.train.check_agreement", side_effect=lost),
        mock.patch("titanlite.runtime.watchdog.ANSWER_SECONDS", 0),
    ):
        return command(*words)[::2]


def test_a_rank_that_is_lost_before_the_watchdog_starts_costs_no_traceback(tmp_path):
    for status, said in on_ranks(2, _with_a_lost_peer, saving(tmp_path / "run")):
        assert status == 1 and "error: a collective failed (Connection reset by peer)." in said


def without_flock(number):
    return mock.patch.object(fcntl, "flock", side_effect=OSError(number, os.strerror(number)))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_dead_nodes_lock_is_named_and_deleting_it_works(
    tmp_path, monkeypatch, number
):
    monkeypatch.setattr(locks, "PATIENCE_S", 0.05)
    (run := tmp_path / "run").mkdir()
    (run / ".lock").touch()  # An earlier launch, on a mount with flock, has left this.
    words = saving(run, f"--training.data_cache={tmp_path / 'cache'}", steps=1)
    left = {}

    def note_locks(*_):
        left.update({file: file.read_text() for file in run.glob(".lock?*")})

    with without_flock(number):
        with after_backward(note_locks):
            assert command(*words).status == 0
        ((lock, holder),) = left.items()
        assert not lock.exists()
        lock.write_text(holder.replace(socket.gethostname(), "a-dead-node"))
        said = command(*words, "--training.steps=2")
        assert said.status == 2 and f"delete {lock}." in said.err
        lock.unlink()
        succeed([*words, "--training.steps=2"])
    assert names(run) == ["step-1", "step-2"]


def test_without_flock_a_wait_to_tokenize_names_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_S", 0.05)
    (tmp_path / "text.txt").write_text("Some text.")
    (out := tmp_path / "shards").mkdir()
    (lock := out / ".prepare.lock.held").write_text("1\na-dead-node\n")
    with without_flock(errno.ENOLCK), mock.patch.object(locks.log, "warning") as warning:
        warning.side_effect = lambda *_: lock.unlink()
        assert command("prepare", tmp_path / "text.txt", "--out", out).status == 0
    assert f"delete {lock}." in warning.call_args.args[-1]


SEEDS = {
    11: "SIGUSR1 to every process",
    20: "a closed terminal",
    25: "a full disk for TensorBoard",
    38: "a deleted cache",
}


@pytest.mark.slow
def test_after_a_seeded_accident_the_same_command_ends_as_the_unbroken_run_does():
    script = [sys.executable, "-m", "benchmarks", "accidents", "--seeds", *map(str, SEEDS)]
    done = subprocess.run(script, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for seed, kind in SEEDS.items():
        assert f"seed {seed}: {kind} in " in done.stdout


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
