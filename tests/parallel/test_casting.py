"""Mixed precision without FSDP, against plain autograd through a cast of each weight."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.devices import DEVICES
from tests.support.interpreter import interpreted, on_device
from tests.support.jobs import flags, make_state, random_batch, relative_gap, whole
from tests.support.layouts import fill_zeros, options
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.nn.decoder import meta_decoder
from titanlite.nn.projections import mergeable_layers
from titanlite.ops.devices import capability_of
from titanlite.parallel import casting
from titanlite.parallel.fsdp import is_under_fsdp
from titanlite.parallel.mesh import World
from titanlite.runtime.device import manual_gc
from titanlite.train import model_setup
from titanlite.train.job import resolve_job
from titanlite.train.passes import forward_backward, inputs
from titanlite.train.state import build_state
from titanlite.train.step import train_step

TINY = ["--model.args.n_layers=2", "--training.global_batch_size=4", "--moe.aux_loss_coeff=0.1"]
TABLE = "tok_embeddings.weight"


@contextlib.contextmanager
def alone(family, names, *more, device="cpu"):
    """Yield the state of a job of one rank in bf16, and its first batch."""
    config = load_config(None, flags(family, *TINY, *options(f"bf16 {names}"), *more))
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    job = resolve_job(config, 1, capability_of(device))
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        state = build_state(job, World(job.layout, device))
        yield state, random_batch(config, state.world, 1)
    finally:
        dist.destroy_process_group()


def plain_gradients(state, batch):
    model = meta_decoder(state.job.model)
    for layer, router in model.routers.items():
        router.balancing = state.model.routers[layer].balancing
    for layers in mergeable_layers(model):  # One matmul rounds otherwise than several.
        for layer in layers:
            layer.lies_side_by_side = True
    masters = {n: p.detach().clone().requires_grad_() for n, p in state.model.named_parameters()}
    for part in batch.microbatches:
        cast = {name: weight.bfloat16() for name, weight in masters.items()}
        tensors = cast | dict(state.model.named_buffers())
        torch.func.functional_call(model, tensors, inputs(state, part, batch)[:]).backward()
    return {name: weight.grad for name, weight in masters.items()}


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama3", "tied"),
        ("gpt_oss", ""),
        ("gpt_oss", "rounds full"),
        ("deepseek_v3", "reshard"),
        ("deepseek_v3", "rounds op"),
        ("qwen3", "reshard experts"),
    ],
)
def test_one_rank_gets_the_gradients_of_plain_autograd(family, names):
    with alone(family, names) as (state, batch):
        masters = dict(state.model.named_parameters())
        forward_backward(state, batch, {})
        gradients = plain_gradients(state, batch)
    for name, expected in gradients.items():
        assert state.model.get_parameter(name) is masters[name]
        if name == TABLE and names != "tied":  # Ours adds up a token's uses in fp32.
            assert relative_gap(masters[name].grad, expected) < 2**-7
        else:
            assert torch.equal(masters[name].grad, expected), name


def test_a_frozen_weight_is_cast_for_recompute_and_no_copy_outlives_the_step(monkeypatch):
    made, fill = [], casting.Copies.fill

    def noted(self):
        made.extend(map(weakref.ref, self.copies.values()))
        fill(self)

    monkeypatch.setattr(casting.Copies, "fill", noted)
    with alone("llama3", "full") as (state, batch):
        expected = plain_gradients(state, batch)
        for name, weight in state.model.named_parameters():
            weight.requires_grad_("attention" not in name)
        with manual_gc():
            state.runner.train([inputs(state, batch.microbatches[0], batch)])
            assert made and not any(copy() is not None for copy in made)
    for name, weight in state.model.named_parameters():
        assert weight.dtype == torch.float32
        if "attention" in name:
            assert weight.grad is None
        elif name != TABLE:
            assert torch.equal(weight.grad, expected[name]), name


def _two_steps(words, by_fsdp):
    config = load_config(None, words)
    with mock.patch.object(model_setup, "_has_whole_experts", return_value=not by_fsdp):
        state = make_state(config)
    assert is_under_fsdp(state.model.blocks[0].moe.experts.w13) == by_fsdp
    fill_zeros(state)
    steps = [train_step(state, random_batch(config, state.world, n), 1e-3, {}) for n in (1, 2)]
    moments = state.optimizer.state_dict().items()
    means = {name: whole(mean) for name, mean in moments if name.endswith("exp_avg")}
    return [stats.grad_norm for stats in steps], means


def _assert_like_fsdp(names, *more):
    words = flags("gpt_oss", *TINY, *options(f"bf16 {names}"))
    norms, means = on_ranks(2, _two_steps, [*words, *more], False)[0]
    expected_norms, expected_means = on_ranks(2, _two_steps, words, True)[0]
    assert norms == pytest.approx(expected_norms, rel=1e-3)
    for name, mean in expected_means.items():
        assert relative_gap(means[name], mean) < 1e-3, name


@pytest.mark.parametrize(
    "names", ["expert", "expert tensor rounds full", "exact context", "expert lora"]
)
def test_experts_that_one_rank_holds_whole_train_as_they_do_under_fsdp(names):
    _assert_like_fsdp(names)


@pytest.mark.slow
def test_such_experts_do_so_too_with_their_gradients_left_in_bf16():
    pytest.importorskip("triton")
    interpreted(_assert_like_fsdp, "expert", "--kernels.update=triton")


def _updated(device):
    results = []
    for backend in ("triton", "torch"):
        words = f"--kernels.update={backend}", "--training.max_norm=0.01"
        with alone("gpt_oss", "", *words, device=device) as (state, batch):
            stats = train_step(state, batch, 1e-2, {})
        assert state.job.kernels.update == backend
        assert stats.grad_norm > 0.01
        results.append([stats.grad_norm, state.optimizer.state_dict() | state.model.state_dict()])
    (norm, found), (wanted_norm, wanted) = results
    assert norm == pytest.approx(wanted_norm, rel=1e-6)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_left_in_bf16_give_the_update_of_widened_ones(device):
    pytest.importorskip("triton")
    on_device(device, _updated)
