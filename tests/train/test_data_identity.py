"""A resume goes on from its row on the same tokens, in any files, and on no other tokens."""

import json
import os
import shutil
import threading

import numpy as np
import pytest

from tests.support.jobs import metrics
from tests.support.runs import command, job, train
from titanlite.data import identity
from titanlite.train import data_hashes

IDS = np.random.default_rng(0).integers(0, 256, 20_000).astype("<u2")
UNSAMPLED = 5_000


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(identity, "BLOCK_TOKENS", 1_000)
    monkeypatch.setattr(identity, "SAMPLES", 2)


@pytest.fixture
def hashed(monkeypatch):
    """The threads that hashed a whole block, once for each."""
    threads, inner = [], identity._hash

    def spy(before, stream, start, count):
        if count == identity.BLOCK_TOKENS:
            threads.append(threading.current_thread())
        return inner(before, stream, start, count)

    monkeypatch.setattr(identity, "_hash", spy)
    return threads


def flags(folder, steps, data="tokens"):
    data_flags = [
        f"--training.dataset_path={folder / data}",
        f"--training.data_cache={folder}/cache",
    ]
    return [*data_flags, "--checkpoint.enable", f"--training.steps={steps}"]


@pytest.fixture
def run(tmp_path, hashed):
    (tmp_path / "tokens").mkdir()
    IDS.tofile(tmp_path / "tokens/a.bin")
    train(tmp_path / "run", *flags(tmp_path, 2), family="llama3")
    return tmp_path / "run"


def resume(run, *more, data="tokens"):
    return command("train", *job(run, *flags(run.parent, 4, data), *more, family="llama3"))


def edit(file):
    before = file.stat()
    np.memmap(file, "<u2")[UNSAMPLED] ^= 1
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def row_of(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())["position"]["row"]


def test_the_hash_is_made_in_the_background_and_paid_for_once(tmp_path, run, hashed):
    assert len(hashed) == 20 and threading.main_thread() not in hashed
    train(tmp_path / "another", *flags(tmp_path, 1), family="llama3")
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "tokens").rename(tmp_path / "moved")
    assert resume(run, data="moved").status == 0
    assert len(hashed) == 20


def test_the_same_tokens_in_other_files_resume_with_the_unbroken_losses(tmp_path, run):
    train(tmp_path / "unbroken", *flags(tmp_path, 4), family="llama3")
    (tmp_path / "other").mkdir()
    for name, ids in zip("abc", np.split(IDS, [777, 12_345]), strict=True):
        np.save(tmp_path / "other" / name, ids.astype("<i8" if name == "b" else ">u2"))
    assert resume(run, data="other").status == 0
    losses = [[line["loss"] for line in metrics(each)] for each in (run, tmp_path / "unbroken")]
    assert losses[0] == losses[1]


def test_one_edited_token_is_another_corpus(tmp_path, run):
    edit(tmp_path / "tokens/a.bin")
    shutil.rmtree(tmp_path / "cache")
    refused = resume(run)
    assert refused.status == 2 and "trained on other rows" in refused.err
    assert resume(run, "--checkpoint.allow_new_data").status == 0
    assert row_of(run / "checkpoint/step-4") == row_of(run / "checkpoint/step-2")


def test_a_run_that_ended_before_its_hash_says_what_it_could_not_compare(tmp_path, monkeypatch):
    monkeypatch.setattr(data_hashes.Hashing, "start", lambda self: None)
    (tmp_path / "tokens").mkdir()
    IDS.tofile(tmp_path / "tokens/a.bin")
    train(tmp_path / "run", *flags(tmp_path, 2), family="llama3")
    edit(tmp_path / "tokens/a.bin")
    said = resume(tmp_path / "run")
    assert said.status == 0 and "Only 0 tokens" in said.err
