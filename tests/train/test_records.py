"""What a run shows, and what it leaves in its folder."""

import io
import json
import math
import re
import sys
from unittest import mock

import filelock
import pytest

from tests.support.jobs import FAMILIES, metrics
from tests.support.ranks import on_ranks
from tests.support.runs import command, job, scalars, train
from titanlite import load_config, run
from titanlite.cli import main

STEP_LINE = re.compile(
    r"step: ([ \d]\d)  loss: ([ \d]\d\.\d{5})  grad_norm: ([ \d]\d\.\d{4})  "
    r"memory: [ \d]\d+\.\d\dGiB\(\d+\.\d\d%\)  tps: [\d,]+  tflops: [\d,]+\.\d\d  mfu: \d+\.\d\d%"
)
TAGS = """loss_metrics/global_avg_loss loss_metrics/global_max_loss grad_norm lr throughput(tps)
    tflops mfu(%) n_tokens_seen time_metrics/end_to_end(s) time_metrics/data_loading(s)
    memory/max_active(GiB) memory/max_reserved(GiB)"""
TOKENS = 8 * 16


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records") / "run"
    said = train(
        folder,
        *("--training.steps=5", "--metrics.log_freq=2", "--metrics.enable_tensorboard"),
        *("--optimizer.lr=0.01", "--lr_scheduler.warmup_steps=2", "--lr_scheduler.decay_ratio=0.4"),
    )
    return folder, said


def contents(folder):
    files = (f for f in folder.rglob("*") if f.is_file() and f.name != ".lock")
    return {f.relative_to(folder): f.read_bytes() for f in files}


def test_metrics_have_a_line_for_every_step(done):
    lines = metrics(done[0])
    assert [(line["step"], line["tokens"]) for line in lines] == [
        (n, n * TOKENS) for n in range(1, 6)
    ]
    assert [line["lr"] for line in lines] == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.005])
    for key in ("loss", "grad_norm", "tokens_per_s", "mfu", "peak_memory_gib"):
        assert all(0 < line[key] < math.inf for line in lines), key


def test_a_log_has_torchtitans_step_line_and_no_terminal_codes(done):
    folder, said = done
    shown = [(int(s), float(loss), float(norm)) for s, loss, norm in STEP_LINE.findall(said.out)]
    lines = [line for line in metrics(folder) if line["step"] != 3]
    assert shown == [(n["step"], round(n["loss"], 5), round(n["grad_norm"], 4)) for n in lines]
    assert not {"\x1b", "\r"} & set(said.out + said.err)


def test_tensorboard_has_torchtitans_tags(done):
    board = scalars(done[0] / "tb")
    assert set(TAGS.split()) <= board.keys()
    losses = {line["step"]: line["loss"] for line in metrics(done[0]) if line["step"] != 3}
    assert board["loss_metrics/global_avg_loss"] == pytest.approx(losses)


def test_each_layer_reports_its_routing(done):
    shape = json.loads((done[0] / "run.json").read_text())["shape"]
    layers, board = metrics(done[0])[-1]["moe"], scalars(done[0] / "tb")
    assert list(layers) == [str(n) for n in range(shape["n_layers"])]
    for layer, values in layers.items():
        load = values["expert_load"]
        assert (len(load), sum(load)) == (shape["num_experts"], TOKENS * shape["top_k"])
        assert values["idle_experts"] == load.count(0)
        assert values["max_expert_load"] == pytest.approx(max(load) * len(load) / sum(load))
        assert 0 < values["router_entropy"] <= math.log(len(load))
        for key in ("max_expert_load", "idle_experts", "router_entropy"):
            assert board[f"moe/{key}/layer_{layer}"][5] == pytest.approx(values[key])


@pytest.mark.parametrize("plain", [False, True])
def test_a_terminal_shows_progress_and_time_left(tmp_path, monkeypatch, plain):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    assert main(["train", *job(tmp_path / "run", f"--metrics.disable_color_printing={plain}")]) == 0
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", terminal.getvalue())
    assert re.search(r"step 3/3 .* loss \d\.\d+ \d:\d\d:\d\d left", text)
    assert len(STEP_LINE.findall(text)) == 2
    assert bool(re.search(r"\x1b\[3\d[;m]", terminal.getvalue())) != plain


def test_wandb_gets_the_dashboard_values(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    session = wandb.init.return_value
    train(tmp_path / "run", "--metrics.enable_wandb")
    assert [call.kwargs["step"] for call in session.log.call_args_list] == [1, 3]
    assert set(TAGS.split()) <= session.log.call_args.args[0].keys()


def test_later_runs_set_earlier_ones_aside_untouched(tmp_path):
    folder, kept = tmp_path / "run", {}
    for number in (1, 2, 3):
        more = ["--metrics.enable_tensorboard", f"--debug.seed={number}"]
        said = train(folder, *more, f"--training.steps={4 - number}")
        kept[number] = {k: v for k, v in contents(folder).items() if k.parts[0] != "earlier"}
    assert str(folder / "earlier/run-2") in said.out
    assert [contents(folder / f"earlier/run-{n}") for n in (1, 2)] == [kept[1], kept[2]]
    assert len(metrics(folder)) == len(list((folder / "tb").iterdir())) == 1


def test_a_refused_run_leaves_the_earlier_one_in_place(done):
    before = contents(done[0])
    assert command("train", *job(done[0], "--training.dataset_path=absent.txt")).status == 2
    assert contents(done[0]) == before


def test_a_folder_in_use_is_refused(done):
    with filelock.FileLock(done[0] / ".lock"):
        said = command("train", *job(done[0]))
    assert said.status == 2
    assert f"another job is running in {done[0]}" in said.err


def test_profiler_traces_are_in_torchtitans_folders(tmp_path):
    more = ["--profiling.profile_freq=2", "--profiling.profiler_warmup=1", "--training.steps=4"]
    train(tmp_path / "run", "--profiling.enable_profiling", *more)
    for step in (2, 4):
        trace = tmp_path / f"run/profile_traces/iteration_{step}/rank0_trace.json"
        names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
        assert {f"ProfilerStep#{step - 1}", "titanlite::experts_forward"} <= names


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_repeats_bit_for_bit_from_its_own_config(tmp_path, family, ranks):
    a, b = tmp_path / "a", tmp_path / "b"
    config = load_config(None, job(a, "--training.steps=5", family=family))
    assert on_ranks(ranks, run, config) == [a] * ranks
    on_ranks(ranks, run, load_config(a / "config.toml", [f"--job.dump_folder={b}"]))
    first, second = ([(line["loss"], line["grad_norm"]) for line in metrics(f)] for f in (a, b))
    assert first == second
    assert [math.isfinite(loss) for loss, _ in first] == [True] * 5
    assert (a / "gradients.jsonl").read_bytes() == (b / "gradients.jsonl").read_bytes()
    assert command("compare", a, b).status == 0


def test_every_rank_can_write_its_own_events(tmp_path):
    words = job(tmp_path / "run", "--metrics.enable_tensorboard", "--metrics.save_for_all_ranks")
    on_ranks(2, run, load_config(None, words))
    for rank in (0, 1):
        assert list(scalars(tmp_path / f"run/tb/rank_{rank}")["throughput(tps)"]) == [1, 3]
    assert len(metrics(tmp_path / "run")) == 3


@pytest.mark.parametrize("name", ["./tb", "tb/events"])
def test_a_second_run_sets_aside_events_however_their_folder_is_spelled(tmp_path, name):
    for _ in range(2):
        train(tmp_path / "run", "--metrics.enable_tensorboard", f"--metrics.save_tb_folder={name}")
    assert len(list((tmp_path / "run/earlier/run-1" / name).iterdir())) == 1
