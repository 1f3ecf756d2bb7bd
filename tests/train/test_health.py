import gc
import itertools

import pytest

from tests.support.jobs import metrics
from tests.support.memory import live_tensor_bytes
from tests.support.runs import train
from titanlite.metrics import health


@pytest.mark.slow
def test_memory_is_flat_over_200_steps_with_validation_and_saves(tmp_path, monkeypatch):
    steps, held = itertools.count(health.WARMUP_STEPS + 1), {}

    def watch(device):
        if (step := next(steps)) % 50 == 45:
            held[step] = live_tensor_bytes()
        return 0

    monkeypatch.setattr(health, "memory_in_use", watch)
    gc.collect()
    saves = ["--checkpoint.enable", "--checkpoint.interval=25", "--checkpoint.async_mode=async"]
    validation = ["--validation.enable", "--validation.freq=25", "--validation.steps=1"]
    train(tmp_path / "run", "--training.steps=200", *saves, *validation)
    # The loader's thread may hold a batch more or fewer, of 2 KiB each.
    assert len(held) == 4
    assert max(held.values()) - held[45] < 10_000


def test_rising_memory_and_a_late_compile_are_warned_of(tmp_path, monkeypatch):
    leak, graphs = itertools.count(0, 2**25), iter([1] * 6 + [2] * 20)
    monkeypatch.setattr(health, "WINDOW_STEPS", 2)
    monkeypatch.setattr(health, "memory_in_use", lambda device: next(leak))
    monkeypatch.setattr(health, "graphs_compiled", lambda: next(graphs))
    said = train(tmp_path / "run", "--training.steps=13")
    assert "Memory keeps rising: from 0.00 to 0.25 GiB" in said.err
    assert said.err.count("compiled") == 1
    assert "Step 7 compiled 1 more graph" in said.err


def test_warm_up_is_reported_apart_and_one_rise_is_no_leak(tmp_path, monkeypatch):
    memory = iter([0] * 5 + [2**30] * 20)
    monkeypatch.setattr(health, "WINDOW_STEPS", 2)
    monkeypatch.setattr(health, "memory_in_use", lambda device: next(memory))
    said = train(tmp_path / "run", "--training.steps=13")
    lines = metrics(tmp_path / "run")
    assert [line["warmup"] for line in lines] == [True] * 2 + [False] * 11
    steady = 11 * 8 * 16 / sum(line["step_s"] for line in lines[2:])
    assert f"Steady: {steady:,.0f} tokens a second" in said.out
    assert "rising" not in said.err
