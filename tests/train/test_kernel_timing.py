"""Start-up times the backends that could win, and a resumed run keeps its own."""

import json
import logging

import pytest
import torch

from tests.support.choosing import choose
from tests.support.jobs import flags
from tests.support.runs import train
from titanlite import load_config
from titanlite.ops.backends import pytorch_kernels
from titanlite.train.job import resolve_job
from titanlite.train.kernel_timing import trial_of

pytest.importorskip("triton")

H100, TIMING = (9, 0), "--debug.no-deterministic"
EVERY_OP = ["attention", "masked_attention", "experts"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/titanlite/kernels"


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("titanlite"), "propagate", True)
    return caplog


def chosen(job):
    return [getattr(job.kernels, op) for op in EVERY_OP]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([{}], ["cudnn", "triton", "grouped_triton"]),
        ([{"triton": 0.9}], ["triton", "triton", "triton"]),
        ([{"triton": 0.98}], ["cudnn", "triton", "grouped_triton"]),
        ([{"flash": 0.5}, {"flash": 0.8}], ["flash", "flash", "grouped_triton"]),
        ([{"flash": 0.5}, {"flash": 1.1}], ["cudnn", "triton", "grouped_triton"]),
        ([{"flash": 0.5}, {"flash": None}], ["cudnn", "triton", "grouped_triton"]),
    ],
)
def test_the_backend_wins_that_is_clearly_fastest_on_its_slowest_rank(times, expected):
    job, timed = choose(H100, TIMING, times=times)
    assert (chosen(job), timed) == (expected, EVERY_OP)


def test_the_fastest_must_still_pass_its_check():
    times = [{"triton": 0.5, "flash": 0.7}]
    job, _ = choose(H100, TIMING, times=times, failing=["attention: triton"])
    assert job.kernels.attention == "flash"
    assert job.kernel_times["attention"] == {"cudnn": 1, "triton": 0.5, "flash": 0.7}


def test_times_are_kept_for_one_card_and_shape():
    first, _ = choose(H100, TIMING, times=[{"triton": 0.5}])
    again, timed = choose(H100, TIMING, "--optimizer.lr=0.5")
    assert (chosen(again), timed) == (chosen(first), [])
    assert choose(H100, TIMING, card="H200")[1] == EVERY_OP
    assert choose(H100, TIMING, "--model.args.moe_inter_dim=32")[1] == ["experts"]


def test_a_backend_that_could_not_run_is_tried_again_at_the_next_launch():
    choose(H100, TIMING, times=[{"cudnn": None}])
    assert choose(H100, TIMING)[1] == ["attention"]


def test_deterministic_mode_neither_times_nor_reads_the_cache():
    choose(H100, TIMING, times=[{"triton": 0.5}])
    job, timed = choose(H100, "--debug.deterministic")
    assert (chosen(job), timed, job.kernel_times) == (["flash", "flash", "grouped_triton"], [], {})


def test_nothing_is_timed_that_the_config_names_or_that_has_no_rival():
    assert choose(H100, TIMING, "--kernels.attention=flash")[1] == ["experts"]
    assert choose((8, 0), TIMING)[1] == []


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"milliseconds": {"triton": NaN}}'])
def test_a_damaged_cache_is_named_and_written_anew(cache, said, damage):
    choose(H100, TIMING)
    (file,) = cache.glob("experts-*")
    file.write_bytes(damage)
    assert choose(H100, TIMING)[1] == ["experts"]
    assert f"{file} cannot be read" in said.text
    assert choose(H100, TIMING)[1] == []


def test_a_cache_that_cannot_be_written_costs_only_a_warning(cache, said):
    cache.parent.mkdir(parents=True)
    cache.touch()
    assert choose(H100, TIMING, times=[{"triton": 0.5}])[0].kernels.experts == "triton"
    assert "XDG_CACHE_HOME" in said.text


EARLIER = {"device": "H100", "backends": dict.fromkeys(EVERY_OP, "triton")}


def test_a_resumed_run_keeps_its_backends_untimed(said):
    job, timed = choose(H100, TIMING, earlier=EARLIER, times=[{"triton": 9}])
    assert (chosen(job), timed, said.text) == (["triton"] * 3, [], "")


@pytest.mark.parametrize(
    ("words", "change", "message"),
    [
        ([], {"failing": ["experts: triton"]}, "used triton for experts, and goes on with grouped"),
        (["--kernels.experts=grouped_triton"], {}, "used triton for experts"),
        ([], {"card": "H200"}, "chose its kernels on H100"),
        ([], {"earlier": {}}, "does not say which kernels"),
    ],
)
def test_a_resumed_run_says_when_it_cannot_keep_one(said, words, change, message):
    job, _ = choose(H100, TIMING, *words, **{"earlier": EARLIER} | change)
    assert job.kernels.experts == "grouped_triton"
    assert message in said.text


def test_a_checkpoint_records_the_choice(tmp_path):
    train(tmp_path / "run", "--checkpoint.enable", "--training.steps=2")
    (file,) = (tmp_path / "run").rglob("state.json")
    assert json.loads(file.read_text())["kernels"]["backends"]["experts"] == "grouped_mm"


def test_the_experts_are_timed_on_the_rows_that_static_dispatch_would_bring():
    experts = "--model.args.num_experts=4", "--model.args.top_k=1"
    config = load_config(None, flags("gpt_oss", *experts, "--parallelism.expert_parallel_degree=2"))
    trial = trial_of("experts", resolve_job(config, 2, None))
    # Half of each rank's 64 tokens come here, and there is room for half as many again.
    assert (trial.experts, trial.rows, trial.capacity) == (2, 2 * 48, 96)
    trial.prepare(torch.Generator(), torch.float32)(
        pytorch_kernels(torch.device("cpu"), torch.float32)
    )


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_trial_runs_the_jobs_shapes_and_leaves_the_random_state_alone(op):
    job, _ = choose(H100, "--model.args.mask_documents=true" if "masked" in op else TIMING)
    trial, before = trial_of(op, job), torch.get_rng_state()
    if op == "experts":
        assert (trial.tokens, trial.dim, trial.hidden) == (8 * 16, 32, 16)
    else:
        assert (trial.rows, trial.seq, trial.qk_width) == (8, 16, 8)
        assert trial.windows == ((0, 5) if "masked" in op else (0,))
    run = trial.prepare(torch.Generator(), torch.float32)
    run(pytorch_kernels(torch.device("cpu"), torch.float32))
    assert torch.equal(torch.get_rng_state(), before)
