"""Projections of one input as one matmul, against a linear layer for each."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.jobs import flags, make_state, random_batch
from tests.support.layouts import options
from tests.support.operators import Descending, aten
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.ops import merged_linear as merging
from titanlite.train.step import train_step

ROWS = [12, 5, 5]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["adjacent", "moved"])
@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize("frozen", [(), (0,), (2,), (1, 2, 3)])
def test_one_matmul_gives_each_layers_results_and_gradients(order, has_biases, frozen):
    torch.manual_seed(0)
    pieces = torch.randn(1 + sum(ROWS), 7)[1:].split(ROWS)
    inputs = [torch.randn(2, 3, 7), *(pieces[index].detach() for index in order)]
    inputs += [torch.randn(rows) for rows in ROWS if has_biases]
    trained = [each.requires_grad_() for index, each in enumerate(inputs) if index not in frozen]
    x, weights, biases = inputs[0], inputs[1:4], inputs[4:]
    found = merging.merged_linear(x, weights, biases)
    wanted = [F.linear(x, w, b) for w, b in zip(weights, biases or [None] * 3, strict=True)]
    grads = [torch.randn_like(out) for out in wanted]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(o, trained, grads) for o in (found, wanted)))
    is_a_view = merging.joined(weights).data_ptr() == weights[0].data_ptr()
    assert is_a_view == (order == (0, 1, 2))


class _Matmuls(Descending):
    def __init__(self):
        super().__init__()
        self.widths, self.joined = set(), set()

    def run(self, func, args, kwargs):
        out = func(*args, **kwargs)
        if func.overloadpacket in (aten.mm, aten.addmm):
            self.widths.add(out.shape[1])
        if func.overloadpacket is aten.cat and out.dim() == 2:
            self.joined.add(len(out))
        return out


def _second_step(names, hooked):
    shape = "--model.args.n_layers=1", "--model.args.n_heads=4", "--model.args.n_kv_heads=1"
    config = load_config(None, flags("llama3", *shape, *options(names)))
    state, calls = make_state(config), []
    if hooked:
        state.model.blocks[0].attention.wk.register_forward_hook(lambda *_: calls.append(1))
    train_step(state, random_batch(config, state.world, 1), 1e-3, {})
    with _Matmuls() as seen:
        train_step(state, random_batch(config, state.world, 2), 1e-3, {})
    dist.barrier()
    return seen.widths, seen.joined, len(calls)


GATE_AND_UP = 2 * 48


@pytest.mark.parametrize(("ranks", "names"), [(1, "bf16"), (1, "bf16 reshard full"), (2, "")])
def test_a_job_merges_its_projections_without_copying_their_weights(ranks, names):
    widths, joined, _ = on_ranks(ranks, _second_step, names, False)[0]
    assert GATE_AND_UP in widths
    assert 8 not in widths  # The keys' own.
    assert not joined & {32 + 8 + 8, GATE_AND_UP}


def test_a_layer_with_a_hook_is_still_called():
    widths, _, calls = on_ranks(2, _second_step, "", True)[0]
    assert calls == 2
    assert {8, GATE_AND_UP} <= widths
