"""The recipe on the dry GPU: one wait, CUDA graphs across phases, launches, and values in bf16."""

import json

import pytest

from benchmarks.parts.counts import ALWAYS_CLIP
from tests.dry_gpu import trace
from tests.support import layouts
from tests.support.dry_jobs import on_dry_gpu, train_in_turn
from tests.support.first_rank import first_rank
from tests.support.jobs import flags, metrics, random_batch, relative_gap
from tests.support.runs import job
from tests.support.saves import tensors
from tests.support.shipped import ROOT
from titanlite import load_config
from titanlite.train.passes import forward_backward

pytestmark = pytest.mark.dry_gpu

RECIPE = [*layouts.options("losses muon narrow clipped"), "--compile.no-enable", ALWAYS_CLIP]
SHIPPED = ROOT / "train_configs/deepseek_v3_16b_recipe.toml"


def kinds(step):
    return [line.split()[0] for line in trace.of(step)]


@pytest.mark.parametrize("graphs", [False, True], ids=["plain", "graphed"])
def test_a_step_waits_once(graphs):
    words = layouts.words("deepseek_v3", "expert tensor") + RECIPE
    config = load_config(None, [*words, f"--compile.cuda_graphs={graphs}"])
    with first_rank(config, 4) as (_, step):
        for _ in range(4):
            step()
        seen = kinds(step)
    assert seen.count("sync") == 1 and ("replay" in seen) == graphs


def test_muons_launches_do_not_grow_with_the_experts():
    def launches(experts):
        words = "--parallelism.expert_parallel_degree=4", f"--model.args.num_experts={experts}"
        config = load_config(
            None, flags("qwen3", "--optimizer.name=Muon", "--compile.no-enable", *words)
        )
        with first_rank(config, 4) as (state, _):
            forward_backward(state, random_batch(config, state.world, 1), {})
            seen = kinds(lambda: state.optimizer.step(1e-3, 0.5))
        return seen.count("launch") + seen.count("gemm")

    assert launches(128) == launches(8) > 0


def test_a_graph_is_recorded_anew_in_each_phase(tmp_path):
    later = "--training.phases=[{start_step=6, seq_len=8, global_batch_size=16}]"
    words = job(
        tmp_path / "run",
        "--compile.cuda_graphs",
        "--compile.no-enable",
        later,
        "--training.steps=9",
    )
    said = on_dry_gpu("", "./run_train.sh", *words, "--optimizer.name=Muon")
    assert "CUDA graphs are on" in said and "turned off" not in said
    assert [line["phase"] for line in metrics(tmp_path / "run")] == [0] * 5 + [1] * 4


def test_in_bf16_rows_of_experts_on_two_cards_take_one_cards_steps(tmp_path):
    # With fewer tokens than a matrix is wide, Muon would blow up rounding in the missing directions.
    tiny = "--model.args.n_layers=1", "--model.args.num_experts=3", "--training.seq_len=48"
    tiny += "--training.global_batch_size=2", "--training.local_batch_size=1", "--checkpoint.enable"
    tiny += "--training.steps=1", "--compile.no-enable", *layouts.options("muon narrow clipped")
    tiny += "--model.args.mtp_layers=1", "--training.z_loss_coeff=0.01"
    runs = {"start": (1, "--optimizer.lr=0"), "one": (1,), "two": (2,)}
    listed = [(cards, job(tmp_path / name, *tiny, *more)) for name, (cards, *more) in runs.items()]
    train_in_turn("--cards 2 --values", listed)
    start, one, two = (tensors(tmp_path / name, 1) for name in runs)
    for name in (name for name in start if name.startswith("model.") and start[name].dim() > 1):
        assert relative_gap(two[name] - start[name], one[name] - start[name]) < 0.03, name


@pytest.mark.full_size
def test_the_shipped_recipe_trains_through_its_phases_on_eight_cards(tmp_path):
    """Its steps are cut to two microbatches."""
    later = (
        "--training.phases=[{start_step=4, local_batch_size=1, global_batch_size=16, seq_len=8192}]"
    )
    short = [
        "--training.steps=6",
        "--training.global_batch_size=32",
        later,
        "--checkpoint.no-enable",
    ]
    text = ["--training.dataset=python_stdlib", "--model.hf_assets_path=bytes"]
    words = [SHIPPED, *text, *short, f"--job.dump_folder={tmp_path}"]
    said = on_dry_gpu(f"--cards 8 --count {tmp_path}", "./run_train.sh", *words)
    steps = [json.loads(line) for line in (tmp_path / "dry_steps.jsonl").read_text().splitlines()]
    peaks = [line["peak_memory_gib"] for line in metrics(tmp_path)]
    print(f"\n{said}\n{peaks}", *steps, sep="\n")
    for step in (steps[n] for n in (1, 2, 4, 5)):
        assert (step["waits"], step["waits_to_free_memory"], step["graphs_compiled"]) == (1, 0, 0)
