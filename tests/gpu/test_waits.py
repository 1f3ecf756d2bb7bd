"""A step waits for the device once, whatever the model, the precision and the layout."""

import pytest
import torch

from tests.dry_gpu import trace
from tests.dry_gpu.counts import uncovered_share
from tests.support import invariant
from tests.support.first_rank import first_rank, overloaded
from tests.support.jobs import FAMILIES, flags
from tests.support.layouts import words
from tests.support.quantized import RECIPES, converters
from tests.support.shipped import recompute
from titanlite import load_config
from titanlite.ops.quant.formats import native_recipes
from titanlite.torch_private import graphs_compiled

pytestmark = pytest.mark.dry_gpu

EVERYTHING = [
    "--model.args.mask_documents=true",
    "--moe.aux_loss_coeff=0.1",
    "--moe.z_loss_coeff=0.1",
    "--training.workspace_mib=0.01",
    "--activation_checkpoint.mode=full",
]


def second_step(job, ranks=1):
    """Its trace, as lists of words."""
    with first_rank(load_config(None, job), ranks) as (_, step):
        step()
        return [line.split() for line in trace.of(step)]


def waits(lines):
    return sum(line[0] == "sync" for line in lines)


@pytest.mark.parametrize("more", [[], EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_waits_once(family, more):
    assert waits(second_step(flags(family, *more))) == 1


@pytest.mark.parametrize(
    ("backend", "ranks", "names"), [("fla", 1, ""), ("torch", 4, "tensor context expert op")]
)
def test_gated_delta_net_adds_no_wait(backend, ranks, names):
    sizes = "--model.args.linear_key_dim=64", "--debug.no-deterministic"
    lines = second_step(
        [*words("qwen3_5", names), *sizes, f"--kernels.delta_rule={backend}"], ranks
    )
    assert any("chunk_gated_delta_rule" in line[-1] for line in lines) == (backend == "fla")
    assert waits(lines) == 1


def test_blocks_of_one_kind_share_their_compiled_code():
    torch.compiler.reset()
    traced = "--compile.enable", "--compile.backend=aot_eager", "--compile.components=model"
    with first_rank(load_config(None, flags("llama3", *traced)), 1) as (state, step):
        before = graphs_compiled()
        step()
    assert graphs_compiled() - before == 1 < len(state.model.blocks)


def test_accumulating_with_weights_and_gradients_kept_gathers_and_reduces_once():
    def calls(*more):
        config = load_config(None, flags("gpt_oss", "--debug.no-deterministic", *more))
        with first_rank(config, 2, keeps=["weights", "gradients"]) as (_, step):
            step()
            lines = [line.split() for line in trace.of(step)]
        return waits(lines), [line[1:3] for line in lines if line[0] == "nccl"]

    once, accumulated = calls(), calls("--training.local_batch_size=1")
    assert accumulated == once
    assert once[0] == 1 and {"all_gather", "reduce_scatter"} <= {call for call, _ in once[1]}


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [
        ("gpt_oss", 1, ""),
        ("llama3", 3, "tied"),
        ("gpt_oss", 4, "replicate expert op"),
        ("deepseek_v3", 4, "expert tensor lora"),
    ],
)
def test_layout_invariance_adds_no_wait(family, ranks, names):
    rows = f"--training.global_batch_size={4 * ranks}"
    lines = second_step(invariant.words(family, names, invariant.MODE, rows), ranks)
    assert {"add_kernel", "read_kernel"} < {line[2] for line in lines if line[0] == "launch"}
    assert waits(lines) == 1


def test_the_triton_experts_add_no_wait():
    lines = second_step(flags("gpt_oss", "--kernels.experts=triton"))
    assert ["launch", "0", "up_kernel"] in lines
    assert waits(lines) == 1


@pytest.mark.parametrize("more", [[], ["--lora.rank=4", "--training.workspace_mib=0.01"]])
@pytest.mark.parametrize("recipe", RECIPES)
def test_8_bit_formats_and_adapters_add_no_wait(recipe, more):
    if recipe not in native_recipes(torch.device("cuda"), grouped=True):
        pytest.skip("this card lacks the format")
    job = flags("gpt_oss", "--model.args.n_layers=1", *converters(recipe), *more)
    assert waits(second_step(job)) == 1


@pytest.mark.parametrize(("family", "more"), [("gpt_oss", "op"), ("deepseek_v3", "expert")])
def test_tensor_and_context_parallelism_add_no_wait(family, more):
    lines = second_step(words(family, f"tensor context {more}"), ranks=4)
    calls = {line[1] for line in lines if line[0] == "nccl"}
    assert {"all_gather", "reduce_scatter", "all_reduce"} < calls
    assert waits(lines) == 1


@pytest.mark.parametrize(("family", "most"), [("gpt_oss", 0), ("deepseek_v3", 0.15)])
@pytest.mark.parametrize("mode", ["none", "full"])
def test_tokens_travel_under_computation(family, mode, most):
    lines = second_step(words(family, "expert4") + recompute(mode), ranks=4)
    assert uncovered_share([" ".join(line) for line in lines]) <= most


def test_tensor_parallelism_multiplies_while_most_of_its_collectives_run():
    lines = second_step([*words("llama3", "tensor unmasked"), "--model.args.n_layers=1"], ranks=2)
    kinds = "".join(
        "m" if line[0] == "gemm" else line[1][0]
        for line in lines
        if line[0] == "gemm" or line[:2] in (["nccl", "all_gather"], ["nccl", "reduce_scatter"])
    )
    # For attention and the feed-forward: a is an all-gather, r a reduce-scatter and m a matmul.
    assert kinds.count("aaaammmm" + "mr" * 4) == kinds.count("aaaammmmm" + "amrm") == 2


def test_static_dispatch_adds_no_wait_in_671b_on_256_ranks_and_exact_one_a_layer():
    job = [
        "--model.name=deepseek_v3",
        "--model.flavor=671B",
        "--model.args.n_layers=3",
        "--model.args.n_dense_layers=1",
        "--training.seq_len=4096",
        "--training.local_batch_size=1",
        "--parallelism.expert_parallel_degree=32",
        *recompute("op"),
    ]
    lines = second_step(job, 256)
    assert waits(lines) == 1
    # In each of two layers, both pieces go out and back in both passes, and none is sent again.
    sends = [line for line in lines if line[:2] == ["nccl", "send"] and int(line[2]) > 2**20]
    assert len(sends) == 2 * 2 * 4 * 32
    small = flags("qwen3", "--model.args.n_layers=3", "--parallelism.expert_parallel_degree=2")
    exact = [*small, "--parallelism.expert_dispatch=exact"]
    with first_rank(load_config(None, exact), 2) as (state, step), overloaded(state, 1):
        step()
        assert waits([line.split() for line in trace.of(step)]) == 1 + 3


READS = {
    "item": lambda ends: ends[0].item(),
    "tolist": lambda ends: ends.tolist(),
    "upload": lambda ends: torch.tensor([1], device=ends.device),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_planted_inside_a_custom_ops_backward_is_counted(read, monkeypatch):
    from titanlite.ops.triton import rows as triton_rows

    original = triton_rows.sum_by_expert
    planted = lambda *given: (READS[read](given[1]), original(*given))[1]  # noqa: E731
    monkeypatch.setattr(triton_rows, "sum_by_expert", planted)
    assert waits(second_step(flags("gpt_oss", "--model.args.n_layers=1"))) == 2
