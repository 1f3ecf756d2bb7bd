import pytest
import torch
from torch.testing import assert_close

from tests.support.models import parity_shape, random_model
from titanlite.nn.context import Context
from titanlite.nn.router import Balancing, route
from titanlite.ops.kernels import Kernels
from titanlite.ops.routing import choose_experts


def shape(**changes):
    return parity_shape("deepseek_v3_plain", route_scale=1.0, **changes)[1]


def test_balancing_bias_picks_experts_but_does_not_weight_them():
    scores, bias = torch.tensor([[0.6, 0.5, 0.1]]), torch.tensor([0.0, 0.0, 1.0])
    routing = route(scores, bias, shape(num_experts=3, top_k=2))
    assert routing.experts.tolist() == [[2, 0]]
    assert_close(routing.weights, torch.tensor([[1 / 7, 6 / 7]]))


@pytest.mark.parametrize(("score_func", "experts"), [("sigmoid", [3, 2]), ("softmax", [0, 1])])
def test_only_allowed_groups_are_picked_when_all_biased_scores_are_negative(score_func, experts):
    grouped = shape(num_experts=4, top_k=2, num_expert_groups=2, score_func=score_func)
    routing = route(torch.tensor([[0.9, 0.1, 0.6, 0.7]]), torch.full((4,), -5.0), grouped)
    assert routing.experts.tolist() == [experts]


def test_ties_go_to_the_lower_index():
    assert choose_experts(torch.ones(1, 64), 3, 8, 2, 2).tolist() == [[0, 1, 2]]
    torch.library.opcheck(
        choose_experts, (torch.rand(2, 5, 8), 2, 4, 2, 2), test_utils="test_faketensor"
    )


def test_forced_balance_gives_every_expert_the_same_load():
    routing = route(torch.rand(2, 8, 12), torch.zeros(12), shape(), forced=True)
    assert routing.experts.flatten().bincount().tolist() == [4] * 12


@pytest.mark.parametrize(("aux", "z"), [(0.3, 0.0), (0.0, 0.2), (0.3, 0.2)])
@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss"])
def test_penalties_and_their_gradients_follow_the_formulas(case, aux, z):
    router = random_model(case, Balancing(0.0, aux, z)).routers[1]
    x = torch.randn(3, 10, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    # These 3 rows are half of a step.
    routing, stats = router(x, Context(Kernels(0, ""), token_weight=1 / 60, row_weight=1 / 6))

    logits = router.gate(x)
    scores = logits.sigmoid() if case == "deepseek_v3" else logits.exp()
    probs = scores / scores.sum(-1, keepdim=True)
    aux_loss = 0
    for chosen, row in zip(routing.experts.view(3, -1), probs, strict=True):
        share = chosen.bincount(minlength=12) / len(chosen)
        aux_loss += 12 * (share * row.mean(0)).sum() / 6
    z_loss = (logits.exp().sum(-1).log() ** 2).sum() / 60
    assert_close(stats.aux_loss, aux_loss * bool(aux))
    assert_close(stats.z_loss, z_loss * bool(z))
    assert_close(stats.entropy, torch.distributions.Categorical(probs).entropy().sum())
    assert stats.counts.tolist() == routing.experts.flatten().bincount(minlength=12).tolist()
    leaves = [x, *router.parameters()]
    assert_close(
        torch.autograd.grad(0 * routing.weights.sum(), leaves),
        torch.autograd.grad(aux * aux_loss + z * z_loss, leaves),
        rtol=1e-4,
        atol=1e-7,
    )
