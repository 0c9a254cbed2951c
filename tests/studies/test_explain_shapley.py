from itertools import permutations

import numpy as np
import pytest

from casebench.studies.explain.results import summarize_regions
from casebench.studies.explain.shapley import compute_region_values, sample_heat_map


def make_game(seed, shape=(8, 5)):
    """Return a random region map with the labels 0, 1 and 3, and a nonlinear score of masks."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(0.05, 0.3, (np.prod(shape), 4))
    return rng.choice([0, 1, 3], shape), lambda masks: np.tanh(masks.reshape(len(masks), -1) @ weights).sum(1)


@pytest.mark.parametrize("seed", range(3))
def test_region_values_equal_mean_gain_over_all_orders(seed):
    region_map, score_masks = make_game(seed)
    expected = np.zeros(5)
    for order in permutations([0, 1, 3]):
        masks = np.array([np.isin(region_map, order[:count]) for count in range(4)])
        expected[list(order)] += np.diff(score_masks(masks)) / 6
    assert compute_region_values(score_masks, region_map, 5) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (9, 2), (40, 21)])
def test_heat_map_sums_to_score_difference(shape):
    region_map, score_masks = make_game(0, shape)
    empty_score, full_score = score_masks(np.array([np.zeros(shape, bool), np.ones(shape, bool)]))
    heat_map = sample_heat_map(score_masks, region_map, np.random.default_rng(0))
    assert heat_map.sum() == pytest.approx(full_score - empty_score)


def test_heat_map_region_sums_converge_to_region_values():
    region_map, score_masks = make_game(1)
    rng = np.random.default_rng(0)
    heat_map = np.mean([sample_heat_map(score_masks, region_map, rng) for _ in range(150)], axis=0)
    expected = compute_region_values(score_masks, region_map, 4)
    actual = np.bincount(region_map.ravel(), heat_map.ravel())
    assert actual == pytest.approx(expected, abs=0.05 * np.abs(expected).max())


def test_heat_map_splits_pairwise_interaction_equally_in_one_sample():
    def score_masks(masks):
        return 1.0 * (masks[:, 0, 0] & masks[:, 1, 2])

    heat_map = sample_heat_map(score_masks, np.zeros((2, 3), int), np.random.default_rng(0))
    assert heat_map.tolist() == [[0.5, 0, 0], [0, 0, 0.5]]


def test_support_pools_positive_values_and_contribution_keeps_signs():
    values = np.array([[3.0, 0, 0, -2, 0], [0, 0, 0, 1, 0], [-1, 0, 0, 0, 0]])
    regions = summarize_regions(values, np.full((3, 5), 0.2), np.arange(3))
    assert regions["face"].support.value == pytest.approx(0.75)
    assert regions["clothes"].support.value == pytest.approx(0.25)
    assert regions["clothes"].contribution.value == pytest.approx(-1 / 3)


def test_support_is_undefined_without_positive_values():
    regions = summarize_regions(-np.ones((2, 5)), np.full((2, 5), 0.2), np.arange(2))
    assert regions["face"].support is None


def test_support_interval_is_unconstrained_if_one_identity_has_all_support():
    regions = summarize_regions(np.array([[1.0] * 5, [-1] * 5]), np.full((2, 5), 0.2), np.arange(2))
    assert regions["face"].support.interval == (0, 1)
