import pytest
import torch
from torch._dynamo.output_graph import OutputGraph

from tests.support.jobs import flags, make_state, observe, random_batch, relative_gap
from tests.support.memory import live_tensor_bytes
from tests.support.ranks import on_ranks
from tests.support.runs import command, job
from titanlite import load_config
from titanlite.models import resolve
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.runtime.device import determinism
from titanlite.tools.generate import Generator, Sampling
from titanlite.torch_private import graphs_compiled
from titanlite.train.step import train_step

# This backend traces and partitions exactly as inductor does, and spares the C++ compiler's time.
TRACED = ["--compile.enable", "--compile.backend=aot_eager"]
SELECTIVE = "--activation_checkpoint.mode=selective --activation_checkpoint.selective_ac_option="
SPLIT = "--parallelism.expert_parallel_degree=2 --parallelism.expert_capacity_factor=4"
NONE = "--activation_checkpoint.mode=none"
MASKED = "--model.args.mask_documents=true"


COMPILE_GRAPH = OutputGraph.call_user_compiler


def refuse_aliased_results(self, graph, *rest):
    """PyTorch 2.11 drops the gradient of a Function's result that is also an intermediate of its own."""
    for name, body in graph.named_modules():
        if name.rpartition(".")[2].startswith("fwd_body"):
            *nodes, output = (node for node in body.graph.nodes if node.op != "placeholder")
            result = output.all_input_nodes[0]
            value = result.meta["example_value"]
            same = [node for node in nodes if node.meta.get("example_value") is value]
            assert len(same) <= 1, f"a Function returns {same[0]} again, as {same[-1]}"
    return COMPILE_GRAPH(self, graph, *rest)


def forget(state):
    torch.compiler.reset()
    OutputGraph.call_user_compiler = refuse_aliased_results


def assert_same_gradients(actual, expected):
    assert (actual.reports[0].expert_load == expected.reports[0].expert_load).all()
    for name, gradient in expected.gradients.items():
        assert relative_gap(actual.gradients[name], gradient) < 1e-5, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "words"),
    [
        ("llama3", 2, f"{SELECTIVE}2 {MASKED}"),
        ("qwen3", 1, f"{SELECTIVE}experts"),
        ("qwen3", 2, f"--activation_checkpoint.mode=full {SPLIT}"),
        ("deepseek_v3", 2, f"{SELECTIVE}op {SPLIT}"),
        ("llama3", 2, f"{NONE} --parallelism.tensor_parallel_degree=2"),
        ("deepseek_v3", 2, f"{NONE} --parallelism.context_parallel_degree=2"),
    ],
)
def test_compiled_gradients_match_eager_ones(family, ranks, words):
    words = flags(family, *words.split())
    assert_same_gradients(observe(ranks, words + TRACED, 1, forget), observe(ranks, words, 1))


@pytest.mark.slow
def test_inductor_matches_eager_and_repeats_bit_for_bit():
    words = flags("gpt_oss", "--model.args.n_layers=1", "--model.args.swiglu_limit=0.05")
    first, second = (observe(1, [*words, "--compile.enable"], 2, forget) for _ in range(2))
    assert_same_gradients(first, observe(1, words, 1))
    assert first.losses == second.losses


def graphs_after_each_step(words):
    torch.compiler.reset()
    config = load_config(None, words)
    with determinism(config.debug):
        state, before, counts = make_state(config), graphs_compiled(), []
        for step in range(4):
            train_step(state, random_batch(config, state.world, step), 0.05, {})
            counts.append(graphs_compiled() - before)
    return counts


@pytest.mark.slow
def test_blocks_share_code_that_routing_and_documents_never_recompile():
    words = flags("qwen3", *TRACED, *f"{SELECTIVE}op {SPLIT} {MASKED}".split())
    shallow, deep = (
        on_ranks(2, graphs_after_each_step, [*words, f"--model.args.n_layers={n}"])[0]
        for n in (2, 5)
    )
    assert shallow[0] > 0
    assert shallow == deep == [shallow[0]] * 4


@pytest.mark.slow
def test_generation_compiles_once_and_holds_the_same_memory_for_any_prompt():
    model = Decoder(resolve(load_config(None, flags("gpt_oss")))[1]).requires_grad_(False)
    initialize(model, 1, torch.device("cpu"))
    torch.compiler.reset()
    before = graphs_compiled()
    eager, compiled = Generator(model, 160), Generator(model, 160, "aot_eager")
    held = set()
    for length in (1, 2, 3, 5, 8, 13, 21, 34, 55, 140):
        request = list(range(length)), 4, Sampling(temperature=0), 256
        assert list(compiled.tokens(*request)) == list(eager.tokens(*request))
        held.add(live_tensor_bytes())
    assert graphs_compiled() - before == 1
    assert len(held) == 1


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "no-such-compiler")
    said = command("train", *job(tmp_path / "run", "--compile.enable"))
    assert said.status == 2
    assert "compile.enable needs a compiler, and no-such-compiler is not there" in said.err
