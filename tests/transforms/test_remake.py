import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.devices import DEVICES, normal
from titanlite.transforms.remake import remade, with_remaking


def kept(make, *inputs):
    return make(*inputs)


def two_layers(cheap, x, first, second, made):
    """Backward needs what was made: whole, as views with other strides, and to make another."""

    def make(x):
        results = x.sin(), x.cos()
        made.extend(weakref.ref(each.untyped_storage()) for each in results)
        return results

    a, b = cheap(make, x)
    inner = cheap(lambda a: a + 1, a) @ second
    return (a @ first + inner).sum() + (b.T[1:] * a.T[:-1]).sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_are_plain_autograds_bit_for_bit(device, checkpointed):
    tensors = normal(device, (5, 8), (8, 3), (8, 3))
    expected = torch.autograd.grad(two_layers(kept, *tensors, []), tensors)
    if checkpointed:
        loss = checkpoint(with_remaking, two_layers, remade, *tensors, [], use_reentrant=False)
    else:
        loss = with_remaking(two_layers, remade, *tensors, [])
    for _ in range(2):
        actual = torch.autograd.grad(loss, tensors, retain_graph=True)
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize(("cheap", "alive", "makes"), [(kept, True, 1), (remade, False, 2)])
def test_what_was_made_is_freed_until_backward_and_remade_once(cheap, alive, makes):
    made = []
    loss = with_remaking(two_layers, cheap, *normal("cpu", (5, 8), (8, 3), (8, 3)), made)
    assert [storage() is not None for storage in made] == [alive] * 2
    loss.backward()
    assert [storage() for storage in made] == [None] * 2 * makes


def test_a_result_that_was_changed_in_place_is_saved_as_it_is():
    x, weight = torch.tensor([2.0]), torch.tensor([1.0], requires_grad=True)
    with_remaking(lambda: remade(torch.square, x).add_(1) * weight).backward()
    assert weight.grad.tolist() == [5.0]


@pytest.mark.parametrize("changed", [0, 1])
def test_changing_an_input_or_another_saved_tensor_is_an_error(changed):
    x, other = tensors = torch.ones(1), torch.ones(1)
    weight = torch.ones(1, requires_grad=True)
    loss = with_remaking(lambda: remade(torch.square, x) * weight + other * weight)
    tensors[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


@pytest.mark.parametrize("device", DEVICES)
def test_a_random_tensor_is_remade_with_the_same_numbers(device):
    x, weight = normal(device, (64,), (64,))
    dropped = []

    def layer():
        dropped.append(remade(torch.nn.functional.dropout, x))
        return (dropped[0] * weight).sum()

    with_remaking(layer).backward()
    assert torch.equal(weight.grad, dropped[0]) and not dropped[0].all()


def test_what_was_remade_is_freed_before_the_rest_of_the_graph():
    (x,), remakes = normal("cpu", (3,)), []

    def make(x):
        remakes.append(weakref.ref((result := x.sin()).untyped_storage()))
        return result

    first, still_held = with_remaking(lambda: ((remade(make, x) * x).sum(), x * x))
    first.backward()
    assert [storage() for storage in remakes] == [None, None] and still_held.grad_fn
