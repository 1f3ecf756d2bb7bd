import errno
import json
import os
import pickle
import re
import resource
import threading
from unittest import mock

import pytest
import torch

from tests.support.ranks import on_ranks
from tests.support.runs import command
from tests.support.saves import (
    after_backward,
    assert_same_run,
    assert_same_tensors,
    names,
    saving,
    succeed,
    tensors,
)
from titanlite.checkpoint import shard_writer, store
from titanlite.checkpoint.shard_writer import write_tensors
from titanlite.files import sha256

DATA = "__0_0.distcp"
FULL = OSError(errno.ENOSPC, "No space left on device")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def cut_off(file):
    os.truncate(file, file.stat().st_size // 2)


def rewrite(checkpoint, name, content):
    """Replace a file, and its checksum with it."""
    (checkpoint / name).write_bytes(content)
    sums = json.loads((checkpoint / store.CHECKSUMS).read_text())
    (checkpoint / store.CHECKSUMS).write_text(json.dumps(sums | {name: sha256(checkpoint / name)}))


@pytest.mark.parametrize("harm", [flip_a_bit, cut_off, os.remove])
def test_harm_to_any_file_is_caught(half, harm):
    checkpoint = half / "checkpoint/step-4"
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(files) == 8
    for file in files:
        assert not store.damage(checkpoint)
        content = file.read_bytes()
        harm(file)
        assert store.damage(checkpoint), file
        file.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, cut_off, os.remove])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(half, unbroken, harm):
    harm(half / "checkpoint/step-4" / DATA)
    said = succeed(saving(half))
    assert f"step-4 is damaged: {DATA}" in said.err
    assert f"Resuming from {half}/checkpoint/step-2" in said.out
    assert names(half) == ["step-2", "step-4", "step-4.damaged"]
    assert_same_run(half, unbroken, 4)


@pytest.mark.parametrize("name", [DATA, "config.toml"])
def test_all_ranks_pass_over_damage_that_one_of_them_finds(half, name):
    flip_a_bit(half / "checkpoint/step-4" / name)
    assert f"Resuming from {half}/checkpoint/step-2" in succeed(saving(half, steps=3), 2).out


def test_with_no_whole_checkpoint_the_run_stops_and_touches_nothing(half):
    for step in (2, 4):
        flip_a_bit(half / f"checkpoint/step-{step}" / DATA)
    before = (half / "metrics.jsonl").read_bytes()
    said = command(*saving(half, steps=6))
    assert said.status == 2
    assert all(text in said.err for text in ("step-2 is damaged", "step-4 is damaged", "No whole"))
    assert (names(half), (half / "metrics.jsonl").read_bytes()) == (["step-2", "step-4"], before)


def test_metadata_that_names_a_foreign_callable_is_refused_and_not_run(half, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    rewrite(half / "checkpoint/step-4", ".metadata", pickle.dumps(MakesAFolder()))
    said = command(*saving(half, steps=6))
    assert said.status == 2
    assert "it names posix.mkdir" in said.err
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused_by_its_version(half):
    rewrite(half / "checkpoint/step-4", store.STATE, b'{"format_version": 99}')
    assert "has format version 99" in command(*saving(half, steps=6)).err


def test_a_background_save_holds_its_own_step_while_training_goes_on(tmp_path, unbroken):
    moved_on, save, in_time = threading.Event(), store.save, []

    def late_save(*arguments):
        in_time.append(moved_on.wait(20))
        save(*arguments)

    with (
        mock.patch.object(store, "save", late_save),
        after_backward(lambda n, _: n == 4 and moved_on.set()),
    ):
        assert command(*saving(tmp_path / "run", "--checkpoint.async_mode=async")).status == 0
    assert all(in_time)
    assert_same_tensors(tensors(tmp_path / "run", 2), tensors(unbroken, 2))
    assert store.read_state(tmp_path / "run/checkpoint/step-2")["optimizer_updates"] == 2


def on_a_full_disk(words, culprit):
    """On the rank `culprit`, the system lets no file of tensors grow past 100 kB."""

    def write(*arguments):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        if int(os.environ.get("RANK", 0)) == culprit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
        try:
            return write_tensors(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with mock.patch.object(shard_writer, "write_tensors", write):
        return command(*words)


@pytest.mark.parametrize("mode", ["disabled", "async"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_named_on_every_rank_and_loses_no_checkpoint(half, unbroken, mode, ranks):
    words = saving(half, f"--checkpoint.async_mode={mode}", "--checkpoint.keep_latest_k=1", steps=8)
    for said in on_ranks(ranks, on_a_full_disk, words, culprit=ranks - 1):
        assert said.status == 1
        # A save that fails in the background is followed by one that blocks.
        assert re.search(rf"cannot save {half}/checkpoint/step-[678]: File too large", said.err)
        assert "Free some space" in said.err
    assert names(half) == ["step-2", "step-4"]
    succeed(words)
    assert names(half) == ["step-8"]
    assert_same_run(half, unbroken, 8)


def write_a_large_tensor_to_a_full_disk(folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, before[1]))
    try:
        write_tensors([torch.zeros(2**20)], [True], folder / DATA)
    except OSError as error:
        return error.errno
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_inside_a_large_tensor_is_not_hidden_by_torch_save(tmp_path):
    assert on_ranks(1, write_a_large_tensor_to_a_full_disk, tmp_path) == [errno.EFBIG]


def test_a_disk_that_is_full_at_the_start_is_named(half):
    with mock.patch("titanlite.metrics.records.write_together", side_effect=FULL):
        said = command(*saving(half, steps=6))
    assert said.status == 1
    assert f"cannot write {half}: No space left" in said.err


def test_a_save_that_fails_at_its_last_file_is_not_kept_and_purges_nothing(half):
    def flush(path):
        if path.name == store.CHECKSUMS:
            raise FULL

    with mock.patch.object(store, "flush", flush):
        said = command(*saving(half, "--checkpoint.keep_latest_k=1", steps=6))
    assert "No space left on device" in said.err
    assert names(half) == ["step-2", "step-4"]


def test_purging_clears_what_a_kill_left_and_spares_what_a_link_points_to(half, tmp_path):
    folder = half / "checkpoint"
    for leftover in (".step-5.partial", ".step-1.purged"):
        (folder / leftover / "tokenizer").mkdir(parents=True)
    (folder / "step-2").symlink_to((folder / "step-2").rename(tmp_path / "archived"))
    succeed(saving(half, "--checkpoint.keep_latest_k=1", steps=6))
    assert names(half) == ["step-6"]
    assert not store.damage(tmp_path / "archived")
