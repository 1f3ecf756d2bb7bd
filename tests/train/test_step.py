import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.jobs import MOE_FAMILIES, flags, make_state, random_batch, relative_gap, whole
from tests.support.models import one_rank, random_tokens
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.data.loader import Batch, Microbatch
from titanlite.train.passes import forward_backward
from titanlite.train.step import train_step


@pytest.fixture
def group():
    with one_rank():
        yield


def start(family, *more):
    config = load_config(None, flags(family, *more))
    state = make_state(config)
    return state, random_batch(config, state.world, 1)


def gradients(model):
    found = torch.cat([whole(p.grad).flatten() for p in model.parameters()])
    model.zero_grad()
    return found


def test_microbatches_of_1_and_99_tokens_weigh_1_and_99(group):
    state, _ = start("llama3")
    parts = [Microbatch(random_tokens(1, n), random_tokens(1, n, seed=1)) for n in (1, 99)]
    report = forward_backward(state, Batch(parts, rows=2, tokens=100), {}).read()
    actual = gradients(state.model)
    logits = torch.cat([state.model(part.tokens)[0] for part in parts])
    loss = F.cross_entropy(logits, torch.cat([part.labels[0] for part in parts]))
    loss.backward()
    assert report.loss == pytest.approx(loss.item(), rel=1e-6)
    assert report.grad_norm == pytest.approx(actual.double().norm().item(), rel=1e-5)
    assert relative_gap(actual, gradients(state.model)) < 1e-5


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_step_leaves_no_trace_in_weights_optimizer_or_bias(poison, group):
    (hit, batch), (spared, _) = start("deepseek_v3"), start("deepseek_v3")
    for state in (hit, spared):
        train_step(state, batch, 0.01, {})
    hook = hit.model.norm.weight.register_hook(lambda grad: grad * poison)
    assert train_step(hit, batch, 0.01, {}).skipped.endswith("not finite in norm.weight")
    hook.remove()
    assert_close(hit.model.state_dict(), spared.model.state_dict(), rtol=0, atol=0)
    for state in (hit, spared):
        train_step(state, batch, 0.01, {})
    assert_close(hit.model.state_dict(), spared.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mode", "option"), [("full", "op"), ("selective", "op"), ("selective", "2")]
)
def test_backward_uses_the_experts_that_forward_chose(mode, option, group):
    words = [
        f"--activation_checkpoint.{w}" for w in (f"mode={mode}", f"selective_ac_option={option}")
    ]
    found = []
    for shift in (0.0, 100.0):
        state, batch = start("gpt_oss", *words)
        loss = state.model(*batch.microbatches[0][:2])
        for router in state.model.routers.values():
            router.expert_bias.data[:2] += shift  # A recompute would now choose otherwise.
        loss.backward()
        found.append(gradients(state.model))
    assert torch.equal(*found)


def _bias_after_a_step(*more):
    state, batch = start("deepseek_v3", *more)
    biases = [router.expert_bias.fill_(8) for router in state.model.routers.values()]
    with torch.no_grad():
        state.model(batch.microbatches[0].tokens)
    assert all((bias == 8).all() for bias in biases)
    return train_step(state, batch, 0.01, {}).expert_load, torch.stack(biases).numpy()


@pytest.mark.parametrize(
    ("ranks", "word"),
    [
        (2, "--training.local_batch_size=2"),
        (1, "--training.mixed_precision_param=bfloat16"),
        (1, "--training.dtype=bfloat16"),
    ],
)
def test_a_bias_of_8_moves_once_a_step_by_global_training_counts(ranks, word):
    for counts, bias in on_ranks(ranks, _bias_after_a_step, word):
        assert (counts.sum(1) == 8 * 16 * 2).all()
        change = 0.001 * np.sign(32 - counts)
        assert change.any()
        np.testing.assert_allclose(bias - 8, change - change.mean(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "words", "by_bias"),
    [
        ("deepseek_v3", [], True),
        ("deepseek_v3", ["--model.args.score_func=softmax"], False),
        ("gpt_oss", [], False),
    ],
)
def test_the_default_balancing_is_one_that_transformers_can_hold(family, words, by_bias, group):
    state, batch = start(family, *words)
    report = train_step(state, batch, 0.01, {})
    assert state.model.routers[1].expert_bias.any() == by_bias
    assert ("aux_loss" in report.named) != by_bias


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_what_must_be_fp32_is_fp32_inside_the_sharded_bf16_model(family, group):
    state, batch = start(family, "--training.mixed_precision_param=bfloat16")
    model, seen = state.model, {}
    block = model.blocks[1]
    block.attention.register_forward_pre_hook(
        lambda module, args: seen.update(
            x=args[0], weight=module.wo.weight, cos=args[1].rotation[0]
        )
    )
    block.moe.router.register_forward_hook(
        lambda module, _, out: seen.update(scores=out.weights, bias=module.expert_bias)
    )
    model.register_forward_hook(lambda _, __, out: seen.update(loss=out))
    assert np.isfinite(forward_backward(state, batch, {}).read().grad_norm)
    halved = {name for name, tensor in seen.items() if tensor.dtype != torch.float32}
    assert (len(seen), halved) == (6, {"x", "weight"})
    assert {t.dtype for p in model.parameters() for t in (p, p.grad)} == {torch.float32}
    (adam,) = state.optimizer.inner
    assert {t.dtype for each in adam.state.values() for t in each.values()} == {torch.float32}


@pytest.mark.parametrize("implementation", ["fused", "foreach", "for-loop"])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_clipped_updates_match_torch_optim(name, implementation, group):
    words = [f"--optimizer.name={name}", f"--optimizer.implementation={implementation}"]
    words += ["--optimizer.beta1=0.8", "--optimizer.eps=1e-4", "--training.max_norm=0.5"]
    (state, batch), (other, _) = start("llama3", *words), start("llama3")
    model, part = other.model, batch.microbatches[0]
    optimizer = getattr(torch.optim, name)(model.parameters(), 0, (0.8, 0.95), 1e-4, 0.1)
    for lr in (0.003, 0.01, 0.002):
        train_step(state, batch, lr, {})
        F.cross_entropy(model(part.tokens).flatten(0, 1), part.labels.flatten()).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    assert_close(state.model.state_dict(), model.state_dict(), rtol=1e-5, atol=2e-6)
