import pytest
import torch
from torch.testing import assert_close

from tests.support.models import random_model
from titanlite.nn.context import ForwardContext
from titanlite.nn.router import Balancing
from titanlite.ops.backends import Kernels
from titanlite.ops.experts.routing import choose_experts


def router_with(bias, **changes):
    router = random_model("deepseek_v3_plain", route_scale=1.0, **changes).routers[1]
    router.expert_bias.copy_(bias)
    return router


def test_balancing_bias_picks_experts_but_does_not_weight_them():
    scores, bias = torch.tensor([[0.6, 0.5, 0.1]]), torch.tensor([0.0, 0.0, 1.0])
    router = router_with(bias, num_experts=3, top_k=2)
    assert router.choose(scores).tolist() == [[2, 0]]
    assert_close(router.weigh(scores, router.choose(scores)), torch.tensor([[1 / 7, 6 / 7]]))


@pytest.mark.parametrize(("score_func", "experts"), [("sigmoid", [3, 2]), ("softmax", [0, 1])])
def test_only_allowed_groups_are_picked_when_all_biased_scores_are_negative(score_func, experts):
    router = router_with(-5.0, num_experts=4, top_k=2, num_expert_groups=2, score_func=score_func)
    assert router.choose(torch.tensor([[0.9, 0.1, 0.6, 0.7]])).tolist() == [experts]


def test_ties_go_to_the_lower_index():
    assert choose_experts(torch.ones(1, 64), 3, 8, 2, 2).tolist() == [[0, 1, 2]]
    torch.library.opcheck(
        choose_experts, (torch.rand(2, 5, 8), 2, 4, 2, 2), test_utils="test_faketensor"
    )


def test_forced_balance_gives_every_expert_the_same_load():
    router = router_with(0.0)
    router.balancing = Balancing(forced=True)
    routing = router(torch.rand(2, 8, 32), ForwardContext(Kernels(0, "")))
    assert routing.experts.flatten().bincount().tolist() == [4] * 12


@pytest.mark.parametrize(("aux", "z"), [(0.3, 0.0), (0.0, 0.2), (0.3, 0.2)])
@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss"])
def test_penalties_and_their_gradients_follow_the_formulas(case, aux, z):
    router = random_model(case).routers[1]
    router.balancing = Balancing(0.0, aux, z)
    x = torch.randn(3, 10, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    # These 3 rows are half of a step.
    context = ForwardContext(Kernels(0, ""), token_weight=1 / 60, row_weight=1 / 6)
    routing, stats = router(x, context), context.outputs.stats

    logits = router.gate(x)
    scores = logits.sigmoid() if case == "deepseek_v3" else logits.exp()
    probs = scores / scores.sum(-1, keepdim=True)
    aux_loss = 0
    for chosen, row in zip(routing.experts.view(3, -1), probs, strict=True):
        share = chosen.bincount(minlength=12) / len(chosen)
        aux_loss += 12 * (share * row.mean(0)).sum() / 6
    z_loss = (logits.exp().sum(-1).log() ** 2).sum() / 60
    expected = {
        **({"aux_loss": aux_loss} if aux else {}),
        **({"z_loss": z_loss} if z else {}),
        "router_entropy": torch.distributions.Categorical(probs).entropy().sum(),
        "expert_load": routing.experts.flatten().bincount(minlength=12).float(),
    }
    assert_close(stats, expected)
    leaves = [x, *router.parameters()]
    assert_close(
        torch.autograd.grad(sum(context.outputs.losses.values()), leaves),
        torch.autograd.grad(aux * aux_loss + z * z_loss, leaves),
        rtol=1e-4,
        atol=1e-7,
    )
