"""Interval coverage and false positive rate, when the queries of one identity are correlated."""

import numpy as np
import pytest

from casebench.scoring.statistics import compute_bootstrap_intervals, compute_sign_flip_p_values

IDENTITIES = np.repeat(np.arange(60), np.arange(60) % 9 + 4)


def sample_null_values(experiment_count):
    """Return zero-mean values, shaped (query_count, experiment_count) and correlated within an identity."""
    rng = np.random.default_rng(0)
    identity_effects = rng.standard_normal((60, experiment_count))[IDENTITIES]
    return identity_effects + 0.3 * rng.standard_normal(identity_effects.shape)


def test_bootstrap_intervals_have_nominal_coverage():
    lower, upper = compute_bootstrap_intervals(sample_null_values(1000), IDENTITIES, seed=0).T
    assert 0.92 < np.mean((lower < 0) & (upper > 0)) < 0.97


def test_bootstrap_intervals_are_nan_for_one_identity():
    assert np.isnan(compute_bootstrap_intervals(np.eye(3), np.zeros(3), seed=0)).all()


def test_sign_flip_test_has_nominal_false_positive_rate():
    p_values = compute_sign_flip_p_values(sample_null_values(1000), IDENTITIES, seed=0)
    assert 0.03 < np.mean(p_values < 0.05) < 0.07


def test_sign_flip_p_value_is_one_quarter_for_three_equal_identities():
    p_values = compute_sign_flip_p_values(np.full((6, 1), 0.1), np.arange(6) // 2, seed=0)
    assert p_values == pytest.approx(0.25, abs=0.02)
