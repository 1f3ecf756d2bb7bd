"""How the room in dispatch's buffers follows the loads, and stays within its memory."""

import json

import numpy as np
import pytest

from titanlite import load_config
from titanlite.models import resolve
from titanlite.parallel.experts.capacities import Capacities
from titanlite.parallel.experts.sizes import OWN_PAIRS, PAIRS, RELAYED, SENT, routes_of


def routes(ranks=4, nodes=1, tokens=4096):
    """GPT-OSS's 32 experts and top 4."""
    shape = resolve(load_config(None, ["--model.flavor=20b"]))[1]
    return routes_of(shape, ranks, nodes, tokens, 1.5)


def noisy(way, skew, steps, seed=0):
    """Two layers, one of them even, with 2% of noise."""
    mean = way.even * np.array([np.ones(4), skew])[:, None]
    noise = np.random.default_rng(seed).normal(1, 0.02, (steps, *mean.shape))
    return np.minimum(mean * noise, way.most).astype(np.int64)


def follow(capacities, loads):
    """Return the steps that overflow, and those after which the sizes change."""
    found = [((each > capacities.tables).any(), capacities.follow(each)) for each in loads]
    return [np.flatnonzero(column).tolist() for column in zip(*found, strict=True)]


def test_an_even_load_is_what_counting_on_paper_gives():
    way = routes(ranks=4, nodes=2, tokens=1000)
    to_node, to_rank = 1 - 1820 / 35960, 1 - 10626 / 35960  # 16, 24 and 32 choose 4.
    assert way.even[SENT].tolist() == pytest.approx([1000 * to_node] * 2 + [0, 0])
    assert way.even[RELAYED].tolist() == pytest.approx([1000 * to_rank] * 4)
    assert way.even[PAIRS].tolist() == way.even[OWN_PAIRS].tolist() == [2000] * 4


def test_steady_loads_get_room_by_layer_and_by_peer_which_then_stays():
    way = routes()
    capacities, loads = Capacities(way, 2), noisy(way, [0.4, 0.8, 1.2, 1], 500)
    overflows, changes = follow(capacities, loads)
    assert overflows == [] and 1 <= len(changes) <= 4
    spare = (capacities.tables - loads.mean(0))[:, SENT] / way.even[SENT]
    assert (spare > 0.05).all() and (spare < 0.3).all()
    assert set(capacities.tables[:, SENT].flat) <= {4096, *range(0, 4096, 181)}  # 2,886 / 16


def test_a_drifting_load_gets_more_room_before_it_overflows():
    way = routes()
    drift = [noisy(way, [1 + s / 100, 1, 1, 1 - s / 200], 1, s)[0] for s in range(150)]
    overflows, changes = follow(Capacities(way, 2), drift)
    assert overflows == [] and len(changes) < 20


def test_a_jump_overflows_once_and_its_room_is_given_back():
    way = routes()
    capacities, calm = Capacities(way, 2), noisy(way, np.ones(4), 40)
    overflows, _ = follow(capacities, [*calm, *noisy(way, [4, 0, 0, 0], 10), *calm, *calm])
    assert set(overflows) <= {40, 50} and 40 in overflows
    assert way.fullness(capacities.tables[1]).max() < 1.5


def test_stored_capacities_go_on_alike_but_not_on_another_layout():
    way = routes()
    first, resumed, other = Capacities(way, 2), Capacities(way, 2), Capacities(routes(ranks=8), 2)
    follow(first, noisy(way, [0.5, 1, 1, 1.3], 8))
    for each in (resumed, other):
        each.load_state_dict(json.loads(json.dumps(first.state_dict())))
    later = noisy(way, [1, 1, 0.6, 1.3], 30)
    assert follow(resumed, later) == follow(first, later)
    assert resumed.state_dict() == first.state_dict()
    assert other.state_dict() == Capacities(routes(ranks=8), 2).state_dict()


@pytest.mark.parametrize(
    ("fullness", "keep", "lean", "rounds"),
    [
        ([3, 1.5, 1.5], [True] * 3, [False] * 3, [1, 1, 1]),
        ([3, 2, 2], [True] * 3, [False, True, False], [1, 1, 1]),
        ([1, 3, 2], [True] * 3, [False] * 3, [1, 1, 1]),
        ([3, 3, 3.5], [False] * 3, [False, False, True], [1, 1, 2]),
    ],
)
def test_layers_beyond_the_budget_are_lean_and_beyond_the_limit_run_in_rounds(
    fullness, keep, lean, rounds
):
    way = routes()
    found = way.within_memory([way.room(each) for each in fullness], keep)
    assert [(each.is_lean, each.rounds) for each in found] == list(zip(lean, rounds, strict=True))
