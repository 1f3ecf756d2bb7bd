"""CUDA graphs on the dry GPU, where a replay computes nothing and a wait inside a recording fails."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks.parts.counts import ALWAYS_CLIP
from tests.dry_gpu import trace
from tests.support.dry_jobs import on_dry_gpu
from tests.support.first_rank import first_rank
from tests.support.jobs import flags, metrics
from tests.support.runs import job
from tests.support.shipped import ROOT, plan_of, recompute
from titanlite import load_config
from titanlite.train import step_graph

pytestmark = pytest.mark.dry_gpu

GRAPHED = "--compile.cuda_graphs", "--compile.no-enable", "--model.args.mask_documents=true"
SPLIT = "--parallelism.expert_parallel_degree=4"


def kinds(step):
    return [line.split()[0] for line in trace.of(step)]


@pytest.mark.parametrize(
    ("family", "more", "graphs"),
    [
        ("deepseek_v3", [*recompute("full"), "--parallelism.ranks_per_node=2"], 2),
        ("gpt_oss", ["--parallelism.tensor_parallel_degree=2", "--training.local_batch_size=1"], 1),
        ("qwen3_5", ["--debug.no-deterministic", "--model.args.linear_key_dim=64"], 1),
    ],
)
def test_a_step_is_a_replay_and_one_wait_and_a_new_graph_frees_the_old(family, more, graphs):
    with first_rank(load_config(None, flags(family, *GRAPHED, SPLIT, *more)), 4) as (state, step):
        reserved = []
        for _ in range(3):
            for _ in range(4):
                step()
            seen = kinds(step)
            assert (seen.count("replay"), seen.count("sync"), seen.count("nccl")) == (graphs, 1, 0)
            assert seen.count("launch") + seen.count("gemm") < 30
            gc.collect()
            reserved.append(torch.cuda.memory_reserved())
            state.dispatch.resize()
            assert "replay" not in kinds(step)
        assert reserved[2] <= reserved[1]


def test_a_model_with_dropout_gets_no_graph_and_is_told_why():
    with first_rank(load_config(None, flags("llama3", *GRAPHED)), 1) as (state, step):
        state.model.norm.register_forward_hook(lambda _, args, out: F.dropout(out))
        with mock.patch.object(step_graph.log, "warning") as warn:
            seen = [kind for _ in range(4) for kind in kinds(step)]
    assert "replay" not in seen and "draws random numbers" in warn.call_args.args[1]


def test_a_plug_in_that_reads_the_host_is_told_so(tmp_path):
    plugin = tmp_path / "reads.py"
    plugin.write_text(
        "from titanlite import extend\n"
        "extend.register_loss('reads', lambda inputs, *_: inputs.hidden.sum().item() and None or None)\n"
    )
    words = job(tmp_path / "run", *GRAPHED, "--training.steps=5", f"--job.plugins={plugin}")
    said = on_dry_gpu("", "./run_train.sh", *words, "--training.extra_losses=reads", status=1)
    assert "cannot be recorded as a CUDA graph" in said and "Traceback" not in said


def test_a_run_saves_between_replays(tmp_path):
    saving = "--training.steps=6", "--checkpoint.enable", "--checkpoint.interval=4"
    said = on_dry_gpu("", "./run_train.sh", *job(tmp_path / "run", *GRAPHED, *saving))
    assert "CUDA graphs are on" in said and said.count("Saved") == 2
    assert len(metrics(tmp_path / "run")) == 6


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["deepseek_v3_16b", "gpt_oss_20b"])
def test_a_shipped_job_has_few_launches_outside_its_graph_and_the_planned_memory(name):
    words = ["--compile.enable", "--compile.cuda_graphs", ALWAYS_CLIP]
    config = load_config(ROOT / f"train_configs/{name}.toml", words)
    with first_rank(config, 8) as (_, step):
        for _ in range(4):
            step()
        seen, reserved = kinds(step), torch.cuda.memory_reserved()
    plan, launches = plan_of(config, 8), seen.count("launch") + seen.count("gemm")
    print(
        f"\n{name}: {launches} launches, {seen.count('replay')} replays, {reserved / 2**30:.1f} GiB "
        f"reserved; planned {plan.peak_tensor_bytes / 2**30:.1f}, pool {plan.graph_pool_bytes / 2**30:.1f}"
    )
    assert launches <= 100 and seen.count("sync") == 1
    assert plan.peak_tensor_bytes < reserved < plan.peak_tensor_bytes + plan.allowance_bytes
