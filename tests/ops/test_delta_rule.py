import pytest
import torch
import torch.nn.functional as F

from tests.support.jobs import relative_gap
from titanlite.ops.delta_rule import fla
from titanlite.ops.delta_rule.gated import FORGET, continue_from, delta_rule, token_by_token
from titanlite.ops.short_conv import short_conv


def random_inputs(seq, rate=0.1):
    torch.manual_seed(seq)
    q, k = (F.normalize(torch.randn(2, seq, 2, 5), dim=-1) for _ in range(2))
    return [q, k, torch.randn(2, seq, 6, 3), -rate * torch.rand(2, seq, 6), torch.rand(2, seq, 6)]


def with_gradients(function, inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    out = function(*leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    return out, *torch.autograd.grad(out, leaves, grad)


def test_two_tokens_give_the_values_worked_out_on_paper():
    # S = 1 * 0.5 * 4 = 2. It decays to 1, and the correction is 0.5 * (3 - 1), so S = 2 again.
    q, k, v = (torch.tensor(each).view(1, 2, 1, 1) for each in ([1.0, 3], [1.0, 1], [4.0, 3]))
    half = torch.full((1, 2, 1), 0.5)
    assert delta_rule(q, k, v, half.log(), half, "torch").flatten().tolist() == pytest.approx(
        [2, 6]
    )


@pytest.mark.parametrize("rate", [0.01, 20.0], ids=["long_memory", "short"])
@pytest.mark.parametrize("seq", [2, 64, 65, 200])
def test_the_chunked_form_and_its_backward_are_the_rule_under_autograd(seq, rate):
    inputs = random_inputs(seq, rate)
    inputs[3][0, [0, seq // 3, -1]] = FORGET
    found = with_gradients(lambda *each: delta_rule(*each, "torch"), inputs)
    wanted = with_gradients(lambda *each: token_by_token(*each)[0], inputs)
    for ours, theirs in zip(found, wanted, strict=True):
        assert relative_gap(ours, theirs) < 1e-5


def test_a_row_in_pieces_gives_what_it_gives_whole():
    inputs, state = random_inputs(150), torch.zeros(2, 6, 5, 3)
    pieces = zip(*(each.split([70, 1, 1, 78], 1) for each in inputs), strict=True)
    out = torch.cat([continue_from(state, *piece) for piece in pieces], 1)
    wanted, last = token_by_token(*inputs)
    assert relative_gap(out, wanted) < 1e-5 and relative_gap(state, last) < 1e-5


@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution_is_pytorchs_on_each_document(taps):
    lengths = [1, 2, 7, 3]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]

    def plain(x, weight):
        padded = (F.pad(each.mT, (taps - 1, 0)) for each in x.split(lengths, 1))
        return F.silu(torch.cat([F.conv1d(p, weight[:, None], groups=5) for p in padded], -1)).mT

    torch.manual_seed(0)
    inputs = torch.randn(2, 13, 5), torch.randn(5, taps)
    found = with_gradients(lambda x, weight: short_conv(x, weight, positions), inputs)
    for ours, theirs in zip(found, with_gradients(plain, inputs), strict=True):
        assert relative_gap(ours, theirs) < 1e-5


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["fla", "torch"])
def test_on_a_card_it_is_the_rule_and_no_state_crosses_a_documents_start(backend):
    if backend == "fla" and (obstacle := fla.obstacle(torch.cuda.get_device_capability())):
        pytest.skip(obstacle)
    torch.manual_seed(0)
    q, k = (F.normalize(torch.randn(1, 150, 1, 64), dim=-1).bfloat16() for _ in range(2))
    v, g = torch.randn(1, 150, 2, 64).bfloat16(), -0.02 * torch.rand(1, 150, 2)
    g[:, [0, 70, 71]] = FORGET
    inputs = [q, k, v, g, torch.rand(1, 150, 2)]

    def on_card(*tensors):
        return delta_rule(*(each.cuda() for each in tensors), backend).float().cpu()

    found = with_gradients(on_card, inputs)
    wanted = with_gradients(lambda *each: token_by_token(*each)[0], [t.float() for t in inputs])
    for ours, theirs in zip(found, wanted, strict=True):
        assert relative_gap(ours.float(), theirs) < 3e-2
    v[:, :71] *= 1000
    assert torch.equal(on_card(*inputs)[:, 71:], found[0][:, 71:])
