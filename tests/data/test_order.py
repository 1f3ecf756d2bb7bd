import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from titanlite.data.mix import SourceMix, quotas
from titanlite.data.order import shuffled
from titanlite.errors import UserError

WEIGHTS = st.lists(st.integers(1, 50), min_size=1, max_size=12)


@given(st.integers(1, 5000), st.text())
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key)) == list(range(size))


@given(st.integers(100, 2**60), st.text())
def test_any_part_of_a_shuffle_can_be_computed_alone(size, key):
    index = np.arange(size - 100, size)
    places = shuffled(index, size, key)
    assert len(set(places)) == 100 and 0 <= places.min() <= places.max() < size
    assert shuffled(index[7:9], size, key).tolist() == places[7:9].tolist()


@given(st.integers(3000, 9000), st.text())
def test_a_shuffle_is_unrelated_to_the_index_its_neighbours_and_another_key(size, key):
    index = np.arange(size)
    places = shuffled(index, size, key)
    for other in index, np.roll(places, 1), shuffled(index, size, key + "1"):
        assert abs(np.corrcoef(places, other)[0, 1]) < 5 / size**0.5


@given(WEIGHTS, st.integers(0, 10**12))
def test_no_source_is_ever_a_row_off_its_share(weights, first):
    mix = SourceMix(quotas(weights))
    sources, ordinals = mix.locate(np.arange(first, first + 1000))
    for source, (weight, before) in enumerate(zip(weights, mix.counts(first), strict=True)):
        counts = before + np.cumsum(sources == source)
        due = weight * np.arange(first + 1, first + 1001)
        assert np.abs(counts * sum(weights) - due).max() < sum(weights)
        assert ordinals[sources == source].tolist() == list(range(before, counts[-1]))


@pytest.mark.parametrize("weights", [[0.7, 0.3], [np.pi, np.e, 0.01], [1 / 3, 1 / 7, 1e3]])
def test_any_weights_are_kept_to_one_row_in_a_thousand(weights):
    mix = SourceMix(quotas(weights))
    for rows in 1000, 12_345, 10**9:
        shares = np.array(mix.counts(rows)) / rows
        np.testing.assert_allclose(shares, np.array(weights) / sum(weights), rtol=0, atol=1e-3)


def test_a_weight_too_small_to_get_a_row_is_refused():
    with pytest.raises(UserError, match="1e-09"):
        quotas([1, 1e-9])
