import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import titanlite
from tests.support.jobs import flags
from tests.support.runs import command, job, train
from tests.support.shipped import cpu_with, plan_of
from titanlite import load_config
from titanlite.models import FAMILIES
from titanlite.nn.attention import GroupedQueryAttention
from titanlite.nn.feed_forward import FeedForward
from titanlite.plan import startup
from titanlite.plan.cards import CARDS
from titanlite.plan.command import describe_memory
from titanlite.plan.estimate import job_on
from titanlite.train import loop

ROOT = Path(__file__).parents[2]
GIB = 2**30
DIM, HEADS, HIDDEN, LAYERS, VOCAB, SEQ, ROWS = 64, 4, 96, 2, 512, 32, 8
SIZES = {"dim": DIM, "n_heads": HEADS, "n_kv_heads": HEADS, "n_layers": LAYERS, "vocab_size": VOCAB}
STEP = [
    f"--training.seq_len={SEQ}",
    f"--training.global_batch_size={ROWS}",
    "--training.local_batch_size=2",
    "--activation_checkpoint.mode=none",
    "--validation.no-enable",
    "--compile.no-enable",
]
SHARED = [*STEP, *(f"--model.args.{key}={size}" for key, size in SIZES.items())]
DENSE = ["--model.name=llama3", *SHARED, f"--model.args.hidden_dim={HIDDEN}"]
SPARSE = [
    "--model.name=qwen3",
    *SHARED,
    f"--model.args.head_dim={DIM // HEADS}",
    f"--model.args.moe_inter_dim={HIDDEN}",
    "--model.args.num_experts=8",
    "--model.args.top_k=2",
]
MATRICES = LAYERS * (4 * DIM * DIM + 3 * DIM * HIDDEN)
PARAMETERS = MATRICES + 2 * VOCAB * DIM + (2 * LAYERS + 1) * DIM
ATTENTION = ROWS * LAYERS * 4 * DIM * SEQ * (SEQ + 1) // 2  # FLOPs, forward, under the causal mask.
# 0.13 billion parameters: 2 GiB with their gradients and moments.
LARGE = [*DENSE, "--model.args.dim=2048", "--model.args.hidden_dim=8192"]


def plan(gpus, *words):
    said = command("plan", *words, "--gpus", gpus, "--json")
    assert said.status == 0, said.err
    return json.loads(said.out)


def test_a_job_keeps_between_microbatches_what_the_card_has_room_for():
    words = [*LARGE, "--model.args.n_layers=8", "--kernels.update=torch"]
    plans = [plan(2, *words)]
    while plans[-1]["keeps"]:
        needed = plans[-1]["peak_tensor_bytes"] + plans[-1]["allowance_bytes"]
        plans.append(plan(2, *words, f"--memory-gib={needed / GIB - 0.01}"))
    assert [each["keeps"] for each in plans] == [["weights", "gradients"], ["weights"], []]
    assert all(each["fits"] for each in plans)
    most, some, none = (each["sent_within_node"]["fsdp"] for each in plans)
    # Of two microbatches, the second's reduction is saved: half of each fp32 gradient.
    assert some - most == 4 * plans[0]["parameters"] // 2
    assert none > some


@pytest.mark.parametrize(
    ("word", "kept"),
    [
        ("--debug.deterministic", ("weights",)),
        ("--parallelism.fsdp_reshard_after_forward=never", ("gradients",)),
        ("--parallelism.fsdp_reshard_after_forward=always", ()),
        ("--training.enable_cpu_offload", ()),
        ("--training.local_batch_size=4", ()),
    ],
)
def test_some_settings_limit_what_may_be_kept(word, kept):
    assert job_on(CARDS["h100"], titanlite.load_config(None, [*DENSE, word]), 2).could_keep == kept


def test_a_plan_needs_no_data_tokenizer_or_network_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was made"))
    absent = ["--training.dataset_path=absent.txt", "--model.hf_assets_path=./absent"]
    said = command("plan", *DENSE, *absent, "--gpus=2")
    assert said.status == 0, said.err
    kinds = ["weights", "gradients", "optimizer", "activations", "gathered weights", "workspace"]
    for text in (f"{PARAMETERS:,} parameters", *kinds, "allowance", "It fits", "Lower bound"):
        assert text in said.out
    assert not list(tmp_path.iterdir())


def test_a_family_from_outside_is_planned_like_the_one_it_resembles():
    titanlite.register_family("outside", {"small": SIZES | {"hidden_dim": HIDDEN}})
    try:
        outside = plan(2, "--model.name=outside", "--model.flavor=small", *STEP)
    finally:
        del FAMILIES["outside"]
    inside = plan(2, *DENSE)
    assert outside["parameters"] == PARAMETERS
    assert outside["flops_per_step"] == inside["flops_per_step"]
    assert outside["peak_tensor_bytes"] == pytest.approx(inside["peak_tensor_bytes"], rel=0.01)


def test_dense_flops_and_state_equal_a_hand_count():
    found = plan(2, *DENSE)
    flops = 6 * ROWS * SEQ * (MATRICES + VOCAB * DIM) + 3 * ATTENTION
    assert found["flops_per_step"] == flops // 2
    assert found["memory"]["weights"] == pytest.approx(4 * PARAMETERS / 2, rel=0.01)
    assert found["memory"]["optimizer"] == 8 * PARAMETERS // 2
    assert sum(found["memory"].values()) == found["peak_tensor_bytes"]
    # Recomputation stops before a block's last matmul, whose result backward does not need.
    again = 2 * ROWS * SEQ * (MATRICES - LAYERS * DIM * HIDDEN) + ATTENTION
    assert plan(1, *DENSE, "--activation_checkpoint.mode=full")["flops_per_step"] == flops + again


def test_flops_count_only_the_experts_that_a_token_visits():
    found = plan(1, *SPARSE)
    active = LAYERS * (4 * DIM * DIM + 8 * DIM + 2 * 3 * DIM * HIDDEN) + VOCAB * DIM
    assert found["flops_per_step"] == 6 * ROWS * SEQ * active + 3 * ATTENTION
    assert found["parameters"] - found["active_parameters"] == LAYERS * 6 * 3 * DIM * HIDDEN


def test_traffic_is_split_by_parallelism_and_by_where_its_peers_are():
    degrees = ["tensor_parallel_degree=2", "data_parallel_replicate_degree=2"]
    words = [*DENSE, *(f"--parallelism.{degree}" for degree in degrees)]
    one_node, two_nodes = plan(8, *words), plan(8, *words, "--gpus-per-node=4")
    assert one_node["sent_across_nodes"] == {}
    within, across = two_nodes["sent_within_node"], two_nodes["sent_across_nodes"]
    assert (set(within), set(across)) == (
        {"fsdp", "tensor", "statistics"},
        {"replicate", "statistics"},
    )
    for kind, size in one_node["sent_within_node"].items():
        assert within.get(kind, 0) + across.get(kind, 0) == size
    # Two replicas swap their fp32 shards, each a quarter of the model.
    assert across["replicate"] == pytest.approx(4 * PARAMETERS / 4, rel=0.01)


def test_a_ring_leaves_a_node_once_and_one_hop_for_each_peer_elsewhere():
    one_hop = "--parallelism.expert_parallel_degree=8", "--parallelism.ranks_per_node=1"
    found = plan(8, *SPARSE, *one_hop, "--gpus-per-node=4")
    within, across = found["sent_within_node"], found["sent_across_nodes"]
    assert across["expert"] / within["expert"] == pytest.approx(4 / 3, rel=1e-3)
    assert across["fsdp"] / within["fsdp"] == pytest.approx(1 / 3, rel=1e-3)


def test_two_hops_send_a_token_to_the_other_node_once_and_in_8_bits_if_the_experts_are():
    job = *SPARSE, "--parallelism.expert_parallel_degree=8", "--gpus-per-node=4"
    job += (
        "--parallelism.expert_capacity_factor=8",
        "--model.args.n_layers=1",
        "--model.args.dim=64",
    )
    job += (
        "--training.seq_len=128",
        "--training.local_batch_size=1",
        "--training.global_batch_size=8",
    )
    ids, scores, wide, narrow = 2 * 8, 2 * 4, 64 * 2, 64 + 4
    sent = plan(8, *job)["sent_across_nodes"]["expert"]
    assert sent == 128 * (4 * wide + ids + 2 * scores)
    sent = plan(8, *job, "--model.converters=quantize.grouped_mm.float8")["sent_across_nodes"]
    assert sent["expert"] == 128 * (2 * wide + 2 * narrow + ids + 2 * scores)


def test_the_cards_figures_decide_the_fit_and_the_bound():
    slow = plan(2, *DENSE, "--gpu=A100", "--tflops=1e-6", "--memory-gib=3")
    assert slow["step_seconds_lower_bound"] == pytest.approx(slow["flops_per_step"] / 1e6)
    # The rest is the part of the reduced gradients' memory that is idle at the peak.
    rest = slow["allowance_bytes"] - int(3 * GIB + 0.08 * slow["peak_tensor_bytes"])
    assert 0 <= rest < slow["memory"]["weights"]
    alone = plan(1, *DENSE, "--gpu=A100")
    assert alone["allowance_bytes"] == int(GIB + 0.08 * alone["peak_tensor_bytes"])
    assert not slow["fits"]
    apart = plan(2, *DENSE, "--gpus-per-node=1", "--network-gb-s=1e-6")
    sent = sum(apart["sent_across_nodes"].values())
    assert apart["step_seconds_lower_bound"] == pytest.approx(sent / 1e3)
    assert apart["fits"]
    assert set(CARDS) == {"a100", "h100", "h200", "b200", "rtx4090"}


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("--memory-gib=0", "should be positive"),
        ("--tflops=nan", "should be positive"),
        ("--parallelism.tensor_parallel_degree=3", "nearest layouts"),
        ("--training.global_batch_size=3", "cannot be split"),
    ],
)
def test_a_mistake_exits_with_2(word, expected):
    said = command("plan", *DENSE, word, "--gpus=2")
    assert said.status == 2
    assert expected in said.err


def test_offload_leaves_only_the_gradients_in_flight_on_the_gpu():
    deep = [*LARGE, "--model.args.n_layers=8", "--training.enable_cpu_offload"]
    memory = plan(2, *deep)["memory"]
    layer = 4 * 2048**2 + 3 * 2048 * 8192
    assert memory["optimizer"] == 0
    assert memory["weights"] < 2**20
    assert 2 * layer < memory["gradients"] < 12 * layer  # All 8 layers' shards would be 16.


@pytest.mark.slow
def test_the_checkpoints_size_is_that_of_a_saved_one(tmp_path):
    words = ["--model.args.dim=512", "--checkpoint.enable", "--training.steps=1"]
    lora = ["--lora.rank=128", f"--checkpoint.initial_load_path={tmp_path}/base/checkpoint/step-1"]
    for run, more in ((tmp_path / "base", words), (tmp_path / "lora", words + lora)):
        train(run, *more, family="llama3")
        saved = sum(file.stat().st_size for file in run.glob("checkpoint/step-1/*.distcp"))
        planned = plan(1, *job(run, *more, family="llama3"))["checkpoint_bytes"]
        assert planned == pytest.approx(saved, rel=0.05)


@pytest.mark.slow
def test_a_search_ranks_what_fits_and_its_flags_give_the_same_plan():
    card = "--memory-gib=5"
    assert not plan(4, *LARGE, card, "--parallelism.data_parallel_replicate_degree=4")["fits"]
    results = plan(4, *LARGE, card, "--search")["results"]
    assert len({json.dumps(result["layout"]) for result in results}) > 1
    assert all(result["fits"] and result["batching"]["rows"] == ROWS for result in results)
    seconds = [result["overlapped_seconds"] for result in results]
    assert seconds == sorted(seconds)
    for result in (results[0], results[-1]):
        assert plan(4, *LARGE, card, *result.pop("flags").split()) == result


@pytest.mark.slow
def test_when_nothing_fits_a_search_says_how_many_gpus_would():
    card = "--memory-gib=4.2"  # The allowance alone is 3 GiB, so two GPUs cannot hold the state.
    out = command("plan", *LARGE, card, "--gpus=2", "--search").out
    gpus = int(re.search(r"Nothing .* fits 2 x h100\. (\d+) GPUs would", out)[1])
    assert 2 < gpus <= 16
    assert plan(gpus, *LARGE, card, *out.splitlines()[-1].split())["fits"]
    hopeless = plan(2, *LARGE, "--memory-gib=0.01", "--search")
    assert hopeless == {"results": [], "gpus_needed": None}


@pytest.mark.slow
def test_torchtitans_dry_run_prints_the_plan_and_trains_nothing(tmp_path):
    variables = {"COMM_MODE": "fake_backend", "NGPU": "4", "NNODES": "2", "PYTHON": sys.executable}
    done = subprocess.run(
        [ROOT / "run_train.sh", *DENSE],
        cwd=tmp_path,
        env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert command("plan", *DENSE, "--gpus=8").out in done.stdout
    assert not list(tmp_path.iterdir())


def on_a_machine_with(times_the_peak, words, monkeypatch):
    """Shrink this machine's memory, and return the plan's account of the job on it."""
    config = titanlite.load_config(None, words)
    memory = int(times_the_peak * plan_of(config, 1, cpu_with(1)).peak_tensor_bytes)
    monkeypatch.setattr(startup, "total_memory", lambda device: memory)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return describe_memory(plan_of(config, 1, cpu_with(memory / GIB)), is_invariant=False)


@pytest.mark.slow
def test_a_job_whose_activations_do_not_fit_is_refused_with_the_plan(tmp_path, monkeypatch):
    words = job(tmp_path / "run", "--training.seq_len=512")
    account = on_a_machine_with(0.9, words, monkeypatch)
    said = command("train", *words)
    assert said.status == 2
    assert " ".join(account.split()) in " ".join(said.err.split())
    assert "--search" in said.err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_running_out_of_memory_shows_the_plan(tmp_path, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    words = job(tmp_path / "run", "--training.seq_len=512", family="deepseek_v3")
    account = on_a_machine_with(1.1, words, monkeypatch)
    monkeypatch.setattr(loop, "train_step", exhaust)
    said = command("train", *words)
    assert said.status == 1
    assert " ".join(account.split()) in " ".join(said.err.partition("out of memory")[2].split())


def test_a_small_job_starts_without_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_plan_elsewhere", lambda *_: pytest.fail("it was traced"))
    train(tmp_path / "run", "--training.steps=1")


def without_overlap(monkeypatch):
    for part in (GroupedQueryAttention, FeedForward):
        monkeypatch.setattr(part, "overlaps_transfers", False)


@pytest.mark.slow
def test_a_compiled_block_that_gathers_whole_is_planned_with_its_normed_inputs(monkeypatch):
    without_overlap(monkeypatch)
    job = *LARGE, "--training.seq_len=8192", "--parallelism.tensor_parallel_degree=2"
    eager, compiled = (plan(2, *job, *more)["memory"] for more in ([], ["--compile.enable"]))
    normed = 2 * 4096 * 2048 * 2  # Two rows of half the tokens, in bf16.
    assert compiled["activations"] - eager["activations"] >= 2 * (LAYERS - 1) * normed


@pytest.mark.parametrize(
    ("words", "compiled", "experts", "loss"),
    [
        ("--gpu=h100 --compile.enable=None", ["model", "loss"], "grouped_triton", "torch"),
        ("--gpu=a100", [], "triton", "triton"),
        (
            "--compile.enable=None --parallelism.expert_parallel_degree=2 "
            "--parallelism.expert_dispatch=exact",
            ["model", "loss"],
            "grouped_triton",
            "torch",
        ),
    ],
)
def test_a_plan_takes_the_kernels_and_compiling_that_the_card_would(words, compiled, experts, loss):
    found = plan(2, *SPARSE, "--training.local_batch_size=4", *words.split())
    assert found["compiled"] == compiled
    attention = "flash" if "a100" in words else "cudnn"
    update = "triton" if "expert_parallel" in words else "torch"
    assert found["kernels"] == dict(attention=attention, experts=experts, loss=loss, update=update)


def test_compiling_changes_neither_the_flops_nor_the_traffic_of_a_plan():
    job = *DENSE, "--parallelism.context_parallel_degree=2"
    eager, compiled = plan(2, *job), plan(2, *job, "--compile.enable")
    for key in ("flops_per_step", "sent_within_node"):
        assert compiled[key] == eager[key]


def test_a_job_that_fits_only_under_even_routing_is_told_so():
    job = *SPARSE, "--parallelism.expert_parallel_degree=4", "--training.seq_len=65536"
    even = plan(4, *job)
    room = f"--memory-gib={1.001 * (even['peak_tensor_bytes'] + even['allowance_bytes']) / GIB}"
    said = command("plan", *job, "--gpus=4", room).out
    assert "It fits" in said and "uneven routing does not fit" in said


@pytest.mark.slow
def test_a_job_that_fits_only_eagerly_is_not_compiled_by_default(monkeypatch):
    without_overlap(monkeypatch)
    job = *DENSE, "--training.seq_len=65536", "--parallelism.tensor_parallel_degree=4"
    job += ("--model.args.n_layers=8",)
    eager = plan(4, *job)
    room = f"--memory-gib={1.001 * (eager['peak_tensor_bytes'] + eager['allowance_bytes']) / GIB}"
    found = plan(4, *job, "--compile.enable=None", room, "--kernels.loss=triton")
    assert found["fits"] and not found["compiled"]


def test_muons_flops_traffic_and_state_are_planned():
    def planned(*more):
        words = flags("llama3", "--model.args.n_layers=2", "--compile.no-enable", *more)
        return plan_of(load_config(None, words), 2)

    adamw, muon = planned(), planned("--optimizer.name=Muon", "--optimizer.moment_dtype=bfloat16")
    # A rank owns half of the matrices, which are 32 wide. Five iterations have three matmuls each.
    shapes = [(32, 32)] * 2 + [(16, 32)] * 2 + [(32, 48)] * 3
    flops = sum(5 * (4 * short * short * long + 2 * short**3) for short, long in shapes)
    assert muon.update_flops == muon.flops_per_step - adamw.flops_per_step == flops
    matrices = 2 * sum(short * long for short, long in shapes)
    assert muon.sent_within_node["optimizer"] == 2 * 2 * matrices // 4
    others = muon.parameters - matrices
    assert muon.checkpoint_bytes == 4 * muon.parameters + 2 * matrices + 4 * others


def test_a_plan_is_of_the_phase_that_needs_most():
    words = flags("gpt_oss", "--model.args.mtp_layers=1", "--compile.no-enable")
    later = "--training.phases=[{start_step=4, seq_len=256}, {start_step=6, seq_len=32}]"
    plan = plan_of(load_config(None, [*words, later]), 1)
    longest = plan_of(load_config(None, [*words, "--training.seq_len=256"]), 1)
    assert (plan.seq_len, plan.peak_tensor_bytes) == (256, longest.peak_tensor_bytes)
    assert [(each.steps, each.seq_len) for each in plan.phases] == [(3, 16), (2, 256), (5, 32)]


def test_phases_that_share_a_trace_have_their_own_work():
    words = flags("llama3", "--training.local_batch_size=1", "--compile.no-enable")
    later = "--training.phases=[{start_step=4, global_batch_size=4}]"
    smaller = plan_of(load_config(None, [*words, "--training.global_batch_size=4"]), 2)
    first, second = plan_of(load_config(None, [*words, later]), 2).phases
    assert first.overlapped_seconds > second.overlapped_seconds == smaller.overlapped_seconds


def test_muons_traffic_does_not_grow_with_the_replicas():
    def sent(replicas):
        words = flags("llama3", "--optimizer.name=Muon", "--compile.no-enable")
        words += [f"--parallelism.data_parallel_replicate_degree={replicas}"]
        plan = plan_of(
            load_config(None, [*words, "--training.global_batch_size=128"]), 2 * replicas
        )
        return sum(
            each.get("optimizer", 0) for each in (plan.sent_within_node, plan.sent_across_nodes)
        )

    assert 0 < sent(32) < 1.25 * sent(4)


@pytest.mark.parametrize("invariant", [False, True])
def test_frozen_first_layers_are_planned_without_their_backward(invariant):
    words = flags("gpt_oss", "--compile.no-enable", f"--debug.layout_invariant={invariant}")
    frozen = "--optimizer.groups=[{match=['embedding', 'layers.0'], lr_scale=0}]"
    less, full = (plan_of(load_config(None, [*words, *more]), 1) for more in ([frozen], []))
    assert less.flops_per_step < full.flops_per_step
    assert less.peak_tensor_bytes < full.peak_tensor_bytes
