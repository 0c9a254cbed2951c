"""The keyed random number generator and the colour conversions."""

import colorsys

import numpy as np
import pytest

from casebench.core.colours import from_hex, from_hsv, to_hex
from casebench.core.sampling import KeyedRng

KEYS = np.arange(40_000)


def test_keyed_rng_matches_splitmix64_reference_output():
    assert KeyedRng(0)._state[0] == 0xE220A8397B1DCDAF  # the published first output for state 0


def test_keyed_rng_value_depends_only_on_its_key():
    indices = np.random.default_rng(0).permutation(len(KEYS))[:50]
    np.testing.assert_array_equal(
        KeyedRng(3, "a", indices).uniform("x"), KeyedRng(3, "a", KEYS).uniform("x")[indices]
    )


@pytest.mark.parametrize("keys", [(4, "a", KEYS), (3, "b", KEYS), (3, "a", KEYS + 1), (3, "a", KEYS, 0)])
def test_keyed_rng_values_are_uncorrelated_for_different_keys(keys):
    correlation = np.corrcoef(KeyedRng(3, "a", KEYS).uniform("x"), KeyedRng(*keys).uniform("x"))[0, 1]
    assert abs(correlation) < 0.02


def test_normal_has_requested_moments_and_three_sigma_bounds():
    samples = KeyedRng(KEYS).normal("n", 5, 2)
    assert samples.mean() == pytest.approx(5, abs=0.04)
    assert samples.std() == pytest.approx(2, abs=0.04)
    assert samples.min() >= -1
    assert samples.max() <= 11


def test_choice_frequency_is_proportional_to_weight():
    assert np.mean(KeyedRng(KEYS).choice("c", {"a": 3, "b": 1}) == "a") == pytest.approx(0.75, abs=0.01)


def test_integer_covers_half_open_range():
    assert set(KeyedRng(KEYS).integer("i", 7)) == set(range(7))


def test_from_hsv_matches_colorsys():
    hsv = np.random.default_rng(0).random((50, 3))
    np.testing.assert_allclose(from_hsv(*hsv.T), [colorsys.hsv_to_rgb(*colour) for colour in hsv])


def test_hex_round_trip_error_is_within_half_a_level():
    rgb = np.random.default_rng(0).random((50, 3))
    np.testing.assert_allclose([from_hex(hex_colour) for hex_colour in to_hex(rgb)], rgb, atol=0.51 / 255)
