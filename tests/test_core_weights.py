"""Case weights and per-row time windows in the additive Cox core."""

import numpy as np
import pytest
import torch

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.posterior import NetworkPosterior
from survpfn.model.weights import get_shared_network

TIMES = np.array([0.3, 0.7, 1.2])


@pytest.fixture(scope="module")
def network():
    return get_shared_network(None, torch.device("cpu"))


def simulate_tied_cohort(seed, row_count=400):
    """Return a left-truncated cohort with times on a coarse grid, so that duplicating a row creates no new tie."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, row_count)).astype(np.float32)
    entry = 0.1 * rng.integers(3, size=row_count)
    event_time = entry + np.ceil(10 * rng.exponential(np.exp(-0.8 * x[0] - 0.3 * x[1] ** 2))) / 10
    time = np.minimum(event_time, 1.3).round(1)
    return x, Outcome(entry.round(1), time, (event_time <= 1.3).astype(int))


def fit_posterior(network, x, outcome):
    return NetworkPosterior.fit_with_state(network, x, np.arange(len(x)), outcome)[0]


def predict_hazard_and_variance(network, x, outcome, queries):
    posterior = fit_posterior(network, x, outcome)
    hazard = posterior.build_cumulative_hazard(network, queries)(TIMES)
    return hazard, posterior.compute_log_hazard_variance(queries, 0.0, TIMES)


def attach_weights(outcome, weight):
    return Outcome(outcome.entry, outcome.time, outcome.event, weight)


@pytest.mark.parametrize("seed", range(3))
def test_integer_weights_are_equivalent_to_duplicated_rows(network, seed):
    x, outcome = simulate_tied_cohort(seed)
    counts = np.random.default_rng(seed).integers(4, size=len(outcome))
    duplicated = np.arange(len(outcome)).repeat(counts)
    actual = predict_hazard_and_variance(network, x, attach_weights(outcome, counts.astype(float)), x[:, :20])
    expected = predict_hazard_and_variance(network, x[:, duplicated], outcome[duplicated], x[:, :20])
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


def test_fractional_weights_that_sum_to_one_are_equivalent_to_one_row(network):
    x, outcome = simulate_tied_cohort(3)
    fraction = 10 ** np.random.default_rng(3).uniform(-12, 0, len(outcome))
    duplicated = np.tile(np.arange(len(outcome)), 2)
    weighted = attach_weights(outcome[duplicated], np.append(fraction, 1 - fraction))
    actual = predict_hazard_and_variance(network, x[:, duplicated], weighted, x[:, :20])
    np.testing.assert_allclose(actual, predict_hazard_and_variance(network, x, outcome, x[:, :20]), rtol=2e-3)


def test_per_row_start_and_times_match_separate_calls(network):
    x, outcome = simulate_tied_cohort(4)
    posterior, queries = fit_posterior(network, x, outcome), x[:, :3]
    start, times = np.array([0, 0.25, 0.8]), TIMES * np.array([[1], [0.7], [0.9]])
    hazard = posterior.build_cumulative_hazard(network, queries)
    variance = posterior.compute_log_hazard_variance(queries, start, times)
    for row in range(3):
        np.testing.assert_allclose(hazard(times)[row], hazard(times[row])[row])
        expected_variance = posterior.compute_log_hazard_variance(queries, start[row], times[row])[row]
        np.testing.assert_allclose(variance[row], expected_variance)


def test_posterior_round_trips_through_tensors(network):
    x, outcome = simulate_tied_cohort(5)
    original = fit_posterior(network, x, outcome)
    posteriors = NetworkPosterior.from_tensors(original.to_tensors()), original
    assert np.array_equal(*(posterior.build_cumulative_hazard(network, x)(TIMES) for posterior in posteriors))
    assert np.array_equal(*(posterior.compute_log_hazard_variance(x, 0.1, TIMES) for posterior in posteriors))
