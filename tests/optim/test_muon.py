import functools
from unittest import mock

import pytest
import torch

from tests.support import layouts
from tests.support.jobs import FAMILIES, flags, make_state, relative_gap, whole
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.nn.init import seed_of
from titanlite.ops import orthogonalize
from titanlite.optim import muon
from titanlite.parallel.shards import locate

MUON = "--optimizer.name=Muon"
FOR_ADAMW = ("norm", "bias", "b13", "b2", "sinks", "tok_embeddings", "output")
CLIPS = (0.3, 1.0, 0.5)


def gradient_of(name, shape, step):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed_of(f"{name}/{step}")))


def _update(words):
    """Return the weights before and after three updates, and the matrices orthogonalised in each."""
    state = make_state(load_config(None, words))
    weights = state.optimizer.parameters
    before = {name: whole(weight) for name, weight in weights.items()}
    with mock.patch.object(muon, "orthogonalize", wraps=orthogonalize.orthogonalize) as spy:
        for step, clip in enumerate(CLIPS):
            for name, weight in weights.items():
                weight.grad = torch.empty_like(weight)
                shard, region = locate(weight.grad)
                shard.copy_(gradient_of(name, weight.shape, step)[region])
            state.optimizer.step(0.01, clip)
    matrices = sum(len(call.args[0]) for call in spy.call_args_list) / len(CLIPS)
    return before, {name: whole(weight) for name, weight in weights.items()}, matrices


@functools.cache
def updated(ranks, *words):
    each = on_ranks(ranks, _update, list(words))
    for _, after, _ in each:  # Each copy of a weight must have taken the same step.
        assert all(torch.equal(after[name], w) for name, w in each[0][1].items() if name in after)
    before, after = ({k: v for rank in each for k, v in rank[i].items()} for i in (0, 1))
    return before, after, sum(rank[2] for rank in each)


def matrices_of(name, tensor):
    if any(part in name for part in FOR_ADAMW):
        return [tensor]
    rows = tensor.shape[-2] // (2 if name.endswith("w13") else 1)
    return list(tensor.view(-1, rows, tensor.shape[-1]))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_matrix_follows_pytorchs_muon_and_the_rest_adamw(family):
    before, after, count = updated(1, *flags(family, MUON))
    matrices = 0
    for name, start in before.items():
        expected = start.clone()
        parts, is_matrix = matrices_of(name, expected), not any(p in name for p in FOR_ADAMW)
        if is_matrix:
            reference = torch.optim.Muon(parts, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
            matrices += len(parts)
        else:
            reference = torch.optim.AdamW(parts, 0.01, (0.9, 0.95), weight_decay=0.1)
        for step, clip in enumerate(CLIPS):
            gradients = matrices_of(name, gradient_of(name, start.shape, step) * clip)
            for part, gradient in zip(parts, gradients, strict=True):
                part.grad = gradient
            reference.step()
        changes = (matrices_of(name, each - start) for each in (after[name], expected))
        for ours, theirs in zip(*changes, strict=True):
            # PyTorch's iteration is in bf16, and this job's in fp32.
            assert relative_gap(ours, theirs) < (0.03 if is_matrix else 1e-4), name
    assert count == matrices


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks", "names", "more"),
    [
        ("gpt_oss", 2, "expert", ""),
        ("deepseek_v3", 2, "tensor", ""),
        ("qwen3", 2, "", "--model.args.num_experts=3"),  # FSDP cuts each expert by rows.
        ("gpt_oss", 4, "replicate expert", ""),
        slow("qwen3", 3, "three_rows three_replicas", ""),  # A shard is not three equal pieces.
        slow("qwen3", 4, "expert", "--model.args.num_experts=2"),
        slow("qwen3", 4, "tensor replicate", "--model.args.num_experts=3"),
        slow("deepseek_v3", 4, "tensor", ""),
        slow("deepseek_v3", 4, "pipeline replicate", ""),
        slow("llama3", 4, "pipeline context tied", ""),
        slow("qwen3", 3, "three_rows", "--model.args.num_experts=2"),  # A rank holds no expert.
    ],
)
def test_every_layout_takes_the_same_steps_and_orthogonalises_each_matrix_once(
    family, ranks, names, more
):
    of_model = " ".join(name for name in names.split() if name in layouts.MODELS)
    before, after, count = updated(ranks, *layouts.words(family, names), MUON, *more.split())
    _, expected, matrices = updated(1, *layouts.words(family, of_model), MUON, *more.split())
    assert count == matrices
    for name, start in before.items():
        assert relative_gap(after[name] - start, expected[name] - start) < 1e-4, name
