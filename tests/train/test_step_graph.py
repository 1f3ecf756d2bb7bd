"""The logic around CUDA graphs, on a CPU. A replay runs the recorded function on its own inputs."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.jobs import flags, make_state, metrics, random_batch
from tests.support.ranks import on_ranks
from tests.support.runs import train
from titanlite import load_config
from titanlite.data.loader import to_microbatch
from titanlite.parallel.shards import local
from titanlite.runtime.device import determinism
from titanlite.train import recording, start, step_graph
from titanlite.train.graph_obstacle import graph_obstacle
from titanlite.train.job import resolve_job
from titanlite.train.step import train_step
from titanlite.train.step_graph import StepGraph

SPLIT = "--parallelism.expert_parallel_degree=2"
PACKED = "--model.args.mask_documents=true", "--training.local_batch_size=2"


class Rerunning:
    """Like a graph, it changes nothing when it records, and always fills the same tensors."""

    def __init__(self, state):
        self.state, self.events, self.rehearsing = state, [], contextlib.nullcontext

    def has_drawn_random_numbers(self):
        return False

    def record(self, work):
        weights, buffers = (
            self.state.optimizer.parameters.values(),
            list(self.state.model.buffers()),
        )
        before, stats = [each.clone() for each in buffers], work()
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)
        if stats is None:
            return work, None
        self.events.append("record")
        outputs = [stats.packed, *(local(each.grad) for each in weights)]
        for each in outputs:
            each.detach().fill_(torch.nan)

        @torch.no_grad()
        def replay():
            self.events.append("replay")
            with torch.enable_grad():
                packed = work().packed
            for place, new in zip(
                outputs, [packed, *(local(p.grad) for p in weights)], strict=True
            ):
                place.copy_(new)
            self.state.optimizer.zero_grad()

        return replay, stats

    def release(self):
        self.events.append("release")


def steps(words, graphed, accident=None):
    config, found, draws = load_config(None, words), [], []
    with determinism(config.debug):
        state = make_state(config)
        recorder = Rerunning(state)
        graph = StepGraph(state, recorder) if graphed else None
        with mock.patch.object(type(state.dispatch), "observe"):  # Only accidents change sizes.
            for step in range(1, 10):
                batch = random_batch(config, state.world, step)
                batch = (accident and step == 6 and accident(state, batch)) or batch
                # On a CPU the statistics would be views of what the next replay fills.
                found.append(copy.deepcopy(train_step(state, batch, 0.01, {"note": step}, graph)))
                draws.append(torch.rand(()).item())  # As an optimizer that rounds at random would.
    assert len(set(draws)) == len(draws)
    assert [each.notes["note"][0] for each in found] == list(range(1, 10))
    return found, recorder.events


def resize(state, batch):
    state.dispatch.capacities.tables += 2
    state.dispatch.resize()


def overflow(state, batch):
    state.dispatch.overflowed = mock.Mock(side_effect=[True] + [False] * 9)


def skip(state, batch):
    state.skip_policy.skip_reason = mock.Mock(side_effect=["a test"] + [None] * 9)


def many_documents(state, batch):
    if state.world.rank == 1:
        return batch._replace(microbatches=[to_microbatch(np.full((2, 17), 7), 7)] * 2)


@pytest.mark.parametrize(
    ("accident", "from_step_6"),
    [
        pytest.param(skip, "replay replay replay replay", marks=pytest.mark.slow),
        pytest.param(resize, "release record replay replay replay", marks=pytest.mark.slow),
        pytest.param(
            overflow, "replay release record replay replay replay", marks=pytest.mark.slow
        ),
        (many_documents, "replay release record replay replay"),
    ],
)
def test_graphed_steps_have_the_bits_of_plain_ones_through_any_accident(accident, from_step_6):
    words = flags("deepseek_v3", SPLIT, *PACKED, "--parallelism.expert_capacity_factor=4")
    (plain, _), (graphed, events) = (
        on_ranks(2, steps, words, on, accident)[0] for on in (False, True)
    )
    assert [each.loss for each in graphed] == [each.loss for each in plain]
    assert np.array_equal(graphed[-1].checksums, plain[-1].checksums)
    # Two plain steps, then two replays as a check, and the steps 3 to 5.
    assert events == ["record", *["replay"] * 5, *from_step_6.split()]


def steps_of_a_graph_that_keeps_its_batch(words):
    replay = recording.Recording.replay

    def stale(self, batch, notes):
        return replay(self, batch._replace(microbatches=self.inputs), notes)

    with (
        mock.patch.object(recording.Recording, "replay", stale),
        mock.patch.object(step_graph.log, "warning") as warn,
    ):
        return *steps(words, True), warn.call_args.args[1]


def test_a_graph_that_ignores_its_inputs_is_found_before_it_trains():
    found, events, said = on_ranks(1, steps_of_a_graph_that_keeps_its_batch, flags("llama3"))[0]
    plain = on_ranks(1, steps, flags("llama3"), False)[0][0]
    assert "a replay differs from a plain step: its loss is" in said
    assert events == ["record", "replay", "replay", "release"]
    assert [each.loss for each in found] == [each.loss for each in plain]


@pytest.mark.parametrize(
    ("words", "capability", "why"),
    [
        ("", (9, 0), None),
        ("", (8, 0), None),
        ("--lora.rank=4", (8, 0), "reads the host on this card"),
        ("--parallelism.pipeline_parallel_degree=2", (9, 0), "a pipeline"),
        (f"{SPLIT} --parallelism.expert_dispatch=exact", (9, 0), "in every layer"),
        ("--training.enable_cpu_offload", (9, 0), "offload"),
    ],
)
def test_a_job_that_cannot_have_graphs_has_a_reason(words, capability, why):
    found = graph_obstacle(resolve_job(load_config(None, words.split()), 2, capability))
    assert found is None if why is None else why in found


def test_a_cpu_run_says_why_it_has_no_graphs_and_trains(tmp_path):
    said = train(tmp_path / "run", "--compile.cuda_graphs", "--training.steps=1")
    assert "this job runs without them: it has no GPU" in said.err
    assert len(metrics(tmp_path / "run")) == 1


@pytest.mark.slow
def test_a_run_validates_saves_and_resumes_between_replays_as_it_does_without(tmp_path):
    more = "--validation.enable --validation.freq=5 --validation.steps=1 --validation.seq_len=16"
    more += " --validation.dataset=holdout --training.holdout=0.2 --training.steps=8"
    words, recorders = [*more.split(), "--checkpoint.enable", "--checkpoint.interval=4"], []

    def on_a_cpu(state):
        recorders.append(Rerunning(state))
        return StepGraph(state, recorders[-1])

    train(tmp_path / "plain", *words)
    with mock.patch.object(start, "step_graph_of", on_a_cpu):
        train(tmp_path / "run", *words)
        train(tmp_path / "run", *words, "--checkpoint.load_step=4")
    assert " ".join(recorders[0].events).count("replay release record") == 1
    for key in ("loss", "grad_norm", "validation_loss"):
        ours, plain = ([line.get(key) for line in metrics(tmp_path / n)] for n in ("run", "plain"))
        assert ours == plain
