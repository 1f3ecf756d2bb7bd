"""The benchmark at its tiny shapes. Only counts are asserted, never a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import counting
from titanlite.ops.experts.routing import choose_experts

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
FAMILIES = ["llama3", "deepseek_v3", "gpt_oss"]
PARTS = ["step", "layer", "budget", "saved", "scaling", "loop"]


def bench(*words, status=0, **environment):
    command = [sys.executable, "-m", "benchmarks", *words]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("bench")
    stacks = ["--stacks", "titanlite", "transformers"]
    bench("all", "--tiny", "--device=cpu", "--rounds=1", f"--out={out}", *stacks)
    return out


@pytest.fixture(scope="module")
def results(folder):
    found = [json.loads(path.read_text()) for path in folder.iterdir()]
    return {(result["part"], result["case"]): result for result in found}


@pytest.mark.parametrize(
    ("run", "floats"),
    [
        (lambda x, i: x.T[:3].unsqueeze(0), 0),
        (lambda x, i: x @ x.T, 0),
        (lambda x, i: x.sin(), 2 * 800),
        (lambda x, i: x * x, 2 * 800),
        (lambda x, i: x.add_(x[0].expand_as(x)), 2 * 800 + 8),
        (lambda x, i: torch.zeros_like(x), 800),
        (lambda x, i: torch.neg(x[:50], out=x[50:]), 800),
        (lambda x, i: x.index_select(0, i), 2 * 16 + 2),
    ],
)
def test_an_operator_is_charged_for_the_elements_that_it_touches(run, floats):
    x, index = torch.ones(100, 8), torch.tensor([3, 5], dtype=torch.int32)
    assert counting.traffic(lambda: run(x, index), CPU).moved.total() == 4 * floats


def test_operators_inside_a_custom_op_are_counted():
    scores = torch.rand(4, 8)
    moved = counting.traffic(lambda: choose_experts(scores, 2, 1, 1, 1), CPU).moved
    assert moved and all(name.startswith("choose_experts: ") for name in moved)


def test_each_way_of_reading_the_host_counts_once():
    x = torch.ones(3)
    seen = counting.traffic(lambda: (x[0].item(), x.tolist(), x.cpu().numpy(), x.nonzero()), CPU)
    assert seen.host_reads == 4


def test_saved_bytes_leave_out_weights_repeats_and_finished_chunks():
    weight, x = torch.ones(8, 8, requires_grad=True), torch.ones(100, 8, requires_grad=True)

    def run():
        out = x @ weight.T + x[:1].sin()
        torch.ones(999, requires_grad=True).exp().sum().backward()
        out.sum().exp().backward()

    assert counting.total(counting.saved(run, lambda: [weight])) == x.nbytes + 4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_model_saves_less_than_in_transformers_and_reads_the_host_once(results, family):
    ours, theirs = results["step", f"{family}, eager"]["stacks"].values()
    assert ours["parameters"] == theirs["parameters"]
    assert 0 < ours["saved_bytes"] < theirs["saved_bytes"]
    assert ours["host_reads"] == 1


def test_routing_changes_none_of_the_layers_counts(results):
    even, skewed = (results["layer", f"{way}, eager"]["stacks"] for way in ("even", "skewed"))
    for count in ("saved_bytes", "moved_bytes", "operator_calls"):
        assert even["titanlite"][count] == skewed["titanlite"][count] > 0
    assert skewed["titanlite"]["host_reads"] == 0


def test_the_budget_bounds_every_piece_and_keeps_the_gradients(results):
    bound, growth = results["budget", "bound"], results["budget", "growth"]
    assert 0 < bound["piece_bytes"] <= bound["budget_bytes"] == bound["naive_piece_bytes"] / 16
    assert bound["gradient_gap"] < 1e-5
    assert all(0 < row["piece_bytes"] <= growth["budget_bytes"] for row in growth["rows"])


@pytest.mark.parametrize("model", ["deepseek_v3 16B", "gpt_oss 20b"])
def test_the_experts_save_the_formula_at_the_real_shapes(results, model):
    result = results["saved", model]
    assert 1 <= result["experts_bytes"] / result["formula_bytes"] <= 1.05


def test_counts_grow_no_faster_than_the_work(results):
    few, many = results["scaling", "experts"]["operator_calls"]
    assert few == many
    for varied in ("tokens", "layers"):
        small, large = results["scaling", varied]["saved_bytes"]
        assert small < large <= 10 * small


def test_lora_trains_a_fraction_of_the_parameters_and_reads_the_host_once(results):
    full, lora = results["lora", "gpt_oss"]["ways"].values()
    assert lora["trained"] == lora["parameters"] - full["trained"] < full["trained"] / 2
    assert lora["host_reads"] == 1


def test_tables_replace_only_what_is_between_the_markers(folder, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("".join(f"{p}\n<!-- bench:{p} -->stale<!-- /bench:{p} -->\n" for p in PARTS))
    bench("tables", f"--out={folder}", f"--docs={page}")
    text = page.read_text()
    assert "stale" not in text
    assert [line for line in text.splitlines() if line in PARTS] == PARTS


def test_the_checkpoint_part_saves_the_same_bytes_in_both_modes():
    sizes = ["--model.args.dim=32", "--model.args.moe_inter_dim=16"]
    lines = bench("checkpoint", *sizes, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert [line.partition(",")[0] for line in lines] == ["disabled: 1 MiB", "async: 1 MiB"]


def test_counts_off_the_dry_gpu_are_refused_with_the_command_to_use(tmp_path):
    done = bench("counts", "--device=cpu", f"--out={tmp_path}", status=2)
    assert "scripts/dry_gpu.sh python -m benchmarks counts" in done.stderr
    assert not any(tmp_path.iterdir())


def test_the_table_of_counts_says_that_it_is_no_gpus_result(tmp_path):
    cost = {"launches": 1234, "waits": 1, "moved_gib": 5.0, "matmul_tflop": 6.0}
    cost |= {"allocated_gib": 7.0, "attention": ["cuDNN"]}
    stacks = {"titanlite, compiled": cost, "torchtitan, compiled": {"skipped": "not installed"}}
    result = {"part": "counts", "case": "llama3", "machine": "H100 (dry)", "tiny": False}
    (tmp_path / "counts.json").write_text(json.dumps(result | {"stacks": stacks}))
    text = bench("tables", f"--out={tmp_path}").stdout
    assert "Counts from the dry GPU, not a GPU's results" in text
    assert "| llama3 | titanlite, compiled | 1,234 | 1 | 5.0 | 6.0 | 7.0 | cuDNN |" in text
    assert "| llama3 | torchtitan, compiled | skipped |" in text


def test_the_estimate_of_a_step_adds_up_as_the_manual_says(tmp_path):
    cost = {"launches": 9, "waits": 1, "allocated_gib": 7.0, "attention": ["cuDNN"], "keeps": []}
    cost |= {"matmul_tflop": 650, "attention_tflop": 800, "moved_gib": 10000}  # 1, 2 and 4 s.
    cost |= {"sent_gib": {"send": 330, "all_gather": 5}, "uncovered_share_of_sends": 0.5}
    result = {"part": "shipped", "case": "a, 1", "config": "a", "microbatches": 1}
    result |= {"machine": "H100 (dry)", "tiny": False}
    (tmp_path / "shipped.json").write_text(json.dumps(result | cost))
    assert "| 5.0 | 330.0 | 7.0 | cuDNN | 7.50 |" in bench("tables", f"--out={tmp_path}").stdout


def test_a_torchtitan_release_without_an_adapter_fails_and_names_those_with_one(tmp_path):
    (tmp_path / "torchtitan.py").touch()
    (tmp_path / "torchtitan-0.3.0.dist-info").mkdir()
    (tmp_path / "torchtitan-0.3.0.dist-info/METADATA").write_text("Version: 0.3.0\n")
    words = ["layer", "--tiny", "--device=cpu", "--stacks=torchtitan", f"--out={tmp_path}/out"]
    done = bench(*words, status=1, PYTHONPATH=str(tmp_path))
    assert "runs torchtitan 0.2.2 and 0.4.0, not 0.3.0" in done.stderr
    assert "Traceback" not in done.stderr
