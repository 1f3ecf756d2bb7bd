"""Plans and remedies under `debug.layout_invariant`. test_plan_accuracy.py has real steps."""

import re

import pytest
import torch

from tests.support.runs import command
from tests.support.shipped import cpu_with, plan_of
from tests.tools.test_plan import (
    ATTENTION,
    DENSE,
    DIM,
    GIB,
    HIDDEN,
    LAYERS,
    PARAMETERS,
    ROWS,
    SEQ,
    SPARSE,
    VOCAB,
    plan,
)
from titanlite import load_config
from titanlite.errors import UserError
from titanlite.plan import startup
from titanlite.plan.cards import CARDS
from titanlite.plan.estimate import job_on
from titanlite.plan.search import gpus_needed, search
from titanlite.runtime.allocator import ways_to_use_less
from titanlite.runtime.process_group import RankInfo

MODE = "--debug.layout_invariant"
CPU = cpu_with(8)


def config_of(*words):
    return load_config(None, [*words, MODE])


def test_the_totals_and_what_is_sent_equal_a_hand_count():
    replicated = "--parallelism.data_parallel_replicate_degree=2"
    found = plan_of(config_of(*DENSE, replicated, "--training.global_batch_size=16"), 4, CPU)
    shard = PARAMETERS // 2
    assert found.memory["gradients"] >= 8 * shard
    assert found.sent_within_node["replicate"] == 8 * shard  # The int64 totals, once a step.
    # For each of two microbatches, the terms are sent once and the blocks gathered twice. The
    # embedding is too, and the last norm and the output are gathered once a step.
    kept = VOCAB * DIM + DIM
    gathered = 4 * (PARAMETERS - kept) + kept
    assert found.sent_within_node["fsdp"] == 4 * (2 * PARAMETERS + gathered) // 2


def test_terms_leave_a_node_for_each_peer_elsewhere_and_no_cache_is_allowed_for():
    words = "--training.local_batch_size=1", "--parallelism.fsdp_reshard_after_forward=never"
    found = plan(8, *DENSE, *words, MODE, "--gpus-per-node=4")
    part = 2 * PARAMETERS // 8  # One rank's, in bf16.
    assert found["sent_across_nodes"]["fsdp"] == 4 * part + 7 * part // 4  # Terms, and a ring.
    assert found["allowance_bytes"] == int(3 * GIB + 0.08 * found["peak_tensor_bytes"])
    without = found["without_layout_invariance"]
    assert without["sent_across_nodes"]["fsdp"] == 7 * (part + 2 * part) // 4  # Sums are in fp32.


def test_traffic_and_flops_go_to_the_parallelism_that_causes_them():
    degrees = "--parallelism.tensor_parallel_degree=2", "--parallelism.expert_parallel_degree=2"
    words = *SPARSE, "--model.name=gpt_oss", f"--model.args.sliding_window={SEQ}"
    found = plan_of(config_of(*words, *degrees, "--training.global_batch_size=2"), 2, CPU)
    assert set(found.sent_within_node) == {"fsdp", "tensor", "expert", "statistics"}
    active = LAYERS * (4 * DIM * DIM + 8 * DIM + 2 * 3 * DIM * HIDDEN) + VOCAB * DIM
    biases = LAYERS * 8 * DIM  # They are added by a matmul over all experts.
    assert found.flops_per_step == 6 * SEQ * (active + biases) + 3 * ATTENTION // ROWS


def test_a_search_keeps_what_decides_the_bits_and_its_flags_give_the_same_plan():
    words = *DENSE, "--parallelism.context_parallel_degree=2", "--training.global_batch_size=4"
    job = job_on(CPU, config_of(*words), 4)
    found = search(job, 4, CPU, 4, budget=2)
    for each, _ in found:
        assert (each.batching.rows, each.batching.microbatch) == (4, 2)
        assert (each.layout.tensor, each.layout.context) == (1, 2)
    assert plan_of(config_of(*words, *found[0].flags.split()), 4, CPU) == found[0].plan
    assert gpus_needed(job, 4, CPU, 4) is None  # Two microbatches cannot occupy more.


def test_a_search_keeps_the_microbatch_of_a_pipeline():
    words = "--parallelism.pipeline_parallel_degree=2", "--training.local_batch_size=8"
    words += "--parallelism.pipeline_parallel_microbatch_size=4", "--memory-gib=1e-6"
    said = command("plan", *DENSE, *words, MODE, "--gpus=2", "--search").out
    assert "8 rows a step,\nmicrobatches of 4" in said
    assert "These change the bits" in said


@pytest.mark.slow
def test_start_up_refuses_with_flags_that_fit(monkeypatch):
    words = (
        *DENSE,
        "--training.seq_len=131072",
        "--model.args.n_layers=16",
        "--training.global_batch_size=2",
        MODE,
    )
    peak = plan_of(load_config(None, words), 1).peak_tensor_bytes
    monkeypatch.setattr(startup, "total_memory", lambda device: int(0.9 * peak))
    with pytest.raises(UserError) as refusal:
        startup.check_step_fits(job_on(CARDS["h100"], load_config(None, words), 1), RankInfo())
    flags = re.search("With the same bits, it fits with (.*)", str(refusal.value))[1].split()
    assert plan(1, *words, *flags, f"--memory-gib={0.9 * peak / GIB}")["fits"]


def test_a_remedy_that_changes_the_bits_says_so():
    config = config_of(*DENSE, "--parallelism.tensor_parallel_degree=2", "--compile.enable")
    lines = ways_to_use_less(config, torch.device("cpu")).splitlines()
    changing = "local_batch_size|workspace_mib|seq_len|offload"
    assert len(lines) == 5
    for line in lines:
        assert ("changes the bits" in line) == bool(re.search(changing, line)), line
