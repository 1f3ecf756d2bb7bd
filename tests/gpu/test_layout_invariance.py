"""`debug.layout_invariant` in bf16 with the fast kernels, while NCCL adds in a shuffled order."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import invariant
from tests.support.dry_jobs import assert_fast_kernels, on_dry_gpu, record, train_in_turn
from tests.support.invariant import MODE
from tests.support.jobs import metrics
from tests.support.runs import job
from tests.support.saves import tensors
from tests.support.shipped import ROOT

SHUFFLED = "--values --shuffle-sums"
MAX_NORM = 0.001
# The interpreter is slow, so a microbatch is one short row. Three ranks divide no width.
TINY = (
    *invariant.BASE,
    "--training.local_batch_size=1",
    "--training.global_batch_size=4",
    "--training.seq_len=8",
    "--training.steps=2",
    f"--training.max_norm={MAX_NORM}",
    "--lr_scheduler.total_steps=4",
    "--metrics.log_freq=1",
    "--checkpoint.enable",
    "--checkpoint.keep_latest_k=0",
    "--compile.no-enable",
)
OPTIONS = invariant.SPLITS | invariant.ARITHMETIC
OPTIONS |= {
    "one_layer": "--model.args.n_layers=1",
    "four_experts": "--model.args.num_experts=4 --model.args.top_k=2",
    "four_keys": "--model.args.n_heads=4 --model.args.n_kv_heads=4 --model.args.dim=32",
    "offload": "--training.enable_cpu_offload",
    "ordinary": "--debug.no-layout-invariant",
    "torch_sums": "--kernels.update=torch",
    **{f"rows{n}": f"--training.global_batch_size={n}" for n in (1, 2, 3, 12)},
    **{f"steps{n}": f"--training.steps={n}" for n in (1, 2, 3)},
}


def words(folder, family, names):
    options = OPTIONS | {"on_base": f"--checkpoint.initial_load_path={folder.with_name('base')}"}
    own = [word for name in names.split() for word in options[name].split()]
    return job(folder, MODE, *TINY, *own, family=family)


def train(tmp_path, family, shared, runs, card="h100"):
    """`runs` lists each command's folder, cards and options."""
    listed = [(n, words(tmp_path / f, family, f"{shared} {names}")) for f, n, names in runs]
    train_in_turn(f"--card {card} --cards 4 {SHUFFLED}", listed)
    for folder, _, names in runs:
        assert_fast_kernels(tmp_path / folder, card)
        if "ordinary" not in names:
            sums = "torch" if "torch_sums" in names else "triton"
            assert record(tmp_path / folder)["kernels"]["update"] == sums


def differences(run, other):
    """Name what differs, of the losses, the gradients' norms and checksums, and the last state."""

    def bits(folder):
        lines = metrics(folder)
        assert all(line["grad_norm"] > MAX_NORM and not line["skipped"] for line in lines)
        return {
            "losses": [(line["loss"], line["grad_norm"], line.get("moe")) for line in lines],
            "checksums": (folder / "gradients.jsonl").read_text(),
            "state": {name: each.tolist() for name, each in tensors(folder, len(lines)).items()},
        }

    ours, theirs = bits(run), bits(other)
    assert len(ours["state"]) > 10
    return [name for name in ours if ours[name] != theirs[name]]


EVERYTHING = ["losses", "checksums", "state"]


def assert_invariant(tmp_path, family, shared, layouts, card="h100"):
    runs = [(str(n), cards, names) for n, (cards, names) in enumerate(layouts)]
    train(tmp_path, family, shared, runs, card)
    found = {run[1:]: differences(tmp_path / run[0], tmp_path / "0") for run in runs[1:]}
    assert found == {layout: [] for layout in found}


@pytest.mark.dry_gpu
def test_four_cards_with_replicated_split_experts_give_the_bits_of_one(tmp_path):
    assert_invariant(
        tmp_path, "qwen3", "one_layer four_experts", [(1, ""), (4, "replicate expert")]
    )


@pytest.mark.dry_gpu
@pytest.mark.full_size
@pytest.mark.parametrize(
    ("family", "shared", "layouts", "card"),
    [
        ("gpt_oss", "one_layer four_experts", [(1, ""), (4, "expert4")], "h100"),
        ("deepseek_v3", "", [(1, ""), (4, "pipeline exact op")], "h100"),
        ("llama3", "tied rows3", [(1, ""), (2, "pipeline"), (3, "replicate3 torch_sums")], "h100"),
        ("llama3", "one_layer offload rows3", [(1, ""), (3, "")], "h100"),
        ("gpt_oss", "one_layer four_experts rows2", [(1, ""), (2, "overflowing full")], "a100"),
        ("qwen3", "one_layer four_experts rowwise rows2", [(1, ""), (2, "expert")], "h100"),
    ],
    ids=["experts", "pipeline", "tied", "offload", "a100", "fp8"],
)
def test_each_layout_gives_the_bits_of_one_card(family, shared, layouts, card, tmp_path):
    assert_invariant(tmp_path, family, shared, layouts, card)


@pytest.mark.dry_gpu
@pytest.mark.full_size
def test_adapters_on_split_experts_give_the_bits_of_one_card(tmp_path):
    runs = [("base", 1, "steps1"), ("a", 1, "lora on_base"), ("b", 4, "lora on_base expert")]
    train(tmp_path, "qwen3", "one_layer four_experts", runs)
    assert differences(tmp_path / "a", tmp_path / "b") == []


@pytest.mark.dry_gpu
@pytest.mark.full_size
def test_tensor_degree_4_repeats_itself_only_in_the_mode(tmp_path):
    runs = [("a", 4, ""), ("b", 4, ""), ("c", 4, "ordinary"), ("d", 4, "ordinary")]
    train(tmp_path, "llama3", "one_layer four_keys tensor4 rows1", runs)
    assert differences(tmp_path / "a", tmp_path / "b") == []
    assert differences(tmp_path / "c", tmp_path / "d") == EVERYTHING


@pytest.mark.dry_gpu
@pytest.mark.full_size
@pytest.mark.parametrize(("mode", "differing"), [("", []), ("ordinary", EVERYTHING)])
def test_a_move_from_4_cards_to_3_to_1_leaves_a_trace_only_without_the_mode(
    mode, differing, tmp_path
):
    moves = [("moved", 4, "steps1 expert"), ("moved", 3, "steps2"), ("moved", 1, "steps3")]
    runs = [(f, n, f"{names} {mode}") for f, n, names in [*moves, ("stayed", 1, "steps3")]]
    train(tmp_path, "qwen3", "one_layer four_experts rows12", runs)
    assert differences(tmp_path / "moved", tmp_path / "stayed") == differing


@pytest.mark.dry_gpu
@pytest.mark.full_size
def test_the_mode_passes_its_start_up_checks_and_orders_its_streams(tmp_path):
    more = words(tmp_path / "run", "gpt_oss", "one_layer four_experts expert rows2")
    said = on_dry_gpu(f"--cards 2 {SHUFFLED} --check-streams", "./run_train.sh", *more)
    assert said.count(" 0 stream-order fault(s)") == 2
    assert "fall back" not in said
    assert_fast_kernels(tmp_path / "run", "h100")


@pytest.mark.cuda
@pytest.mark.full_size
def test_the_cards_of_this_machine_keep_the_promise(tmp_path):
    """One card can change only what it recomputes, what adds the sums, and where it resumes."""
    cards = max(n for n in (1, 2, 4) if n <= torch.cuda.device_count())
    first = "steps1 full" if cards == 1 else "steps1 full expert"
    for folder, ranks, names in (("a", 1, ""), ("b", cards, first), ("b", 1, "op torch_sums")):
        done = subprocess.run(
            ["./run_train.sh", *words(tmp_path / folder, "gpt_oss", f"one_layer {names}")],
            cwd=ROOT,
            env=os.environ | {"PYTHON": sys.executable, "NGPU": str(ranks)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0 and "fall back" not in done.stdout, done.stdout[-5000:]
    assert differences(tmp_path / "a", tmp_path / "b") == []


SUMS = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(rank := dist.get_rank())
for call in range(2):
    x = torch.full((1024,), [256, 1, 1][rank], dtype=torch.bfloat16, device="cuda")
    dist.all_reduce(x)
    print(f"sum {call} {''.join(str(int(each) - 256) for each in x.tolist())}\\n", end="")
dist.destroy_process_group()
"""


@pytest.mark.dry_gpu
@pytest.mark.full_size
def test_shuffled_sums_round_at_each_addition_and_vary_by_call_and_run_but_not_by_rank():
    def sums():
        torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
        said = on_dry_gpu(f"--cards 3 {SHUFFLED}", *torchrun, "--no-python", "python", "-c", SUMS)
        lines = [line for line in said.splitlines() if line.startswith("sum ")]
        assert (len(lines), len(set(lines))) == (6, 2)
        return {line.split()[2] for line in lines}

    found = sums() | sums()
    assert len(found) == 4
    assert all(set(each) == {"0", "2"} for each in found)  # In bf16, 256 + 1 is 256.
