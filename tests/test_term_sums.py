"""The term search's tiled sums, against a dense reference with one entry per event time and row."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from survpfn.data.outcome import Outcome
from survpfn.model import threads
from survpfn.model.additive_cox.terms.derivatives import DAMPING, CoefficientDerivatives
from survpfn.model.additive_cox.terms.likelihood import ProfileLikelihood
from survpfn.stats.scale import EmpiricalDistribution, argsort_float32
from survpfn.train.runtime import configure_arithmetic

ROW_COUNT = 150


def simulate_likelihood(rng, is_left_truncated, has_ties):
    """Return the likelihood of a random weighted outcome, and that outcome in the likelihood's row order."""
    time = rng.exponential(size=ROW_COUNT) + 0.01
    time = np.ceil(20 * time) / 20 if has_ties else time
    entry = time * rng.random(ROW_COUNT) * (rng.random(ROW_COUNT) < 0.6) * is_left_truncated
    event = (rng.random(ROW_COUNT) < 0.7) & (time < np.quantile(time, 0.9))
    outcome = Outcome(entry, time, event * 1, rng.uniform(0.5, 2, ROW_COUNT))
    likelihood = ProfileLikelihood(outcome)
    return likelihood, outcome[likelihood.order]


def compute_dense_reference(outcome, times, log_ratios, increments):
    """Return each row's log likelihood, score and information: 3 x (times, rows)."""
    is_at_risk = (outcome.entry < times[:, None]) & (times[:, None] <= outcome.time)
    is_event = (outcome.time == times[:, None]) & (outcome.event > 0)
    is_tied, mu = is_event & (is_event.sum(1, keepdims=True) > 1), np.exp(log_ratios) * increments[:, None]
    log_likelihood = np.where(is_tied, np.log(-np.expm1(-mu)), is_event * np.log(mu) - mu)
    score = np.where(is_tied, mu / np.expm1(mu), is_event - mu)
    information = np.where(is_tied, mu * (mu * np.exp(mu) - np.expm1(mu)) / np.expm1(mu) ** 2, mu)
    return (values * is_at_risk * outcome.weight for values in (log_likelihood, score, information))


@pytest.mark.parametrize("rows_per_tile", [20, 1000])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("is_left_truncated", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_derivatives_of_windowed_features_match_the_dense_reference(
    monkeypatch, seed, is_left_truncated, has_ties, rows_per_tile
):
    monkeypatch.setattr(threads, "ROWS_PER_TILE", rows_per_tile)
    rng = np.random.default_rng(seed)
    likelihood, outcome = simulate_likelihood(rng, is_left_truncated, has_ties)
    block_edges = np.linspace(0, len(likelihood.event_times), 7).astype(int)
    windows = np.array([(0, 6)] * 3 + [sorted(rng.choice(7, 2, replace=False)) for _ in range(8)] * 2)
    is_active = (windows[:, :1] <= np.arange(6)) & (np.arange(6) < windows[:, 1:])
    values = rng.normal(size=(len(is_active), ROW_COUNT)).astype("f4")
    log_ratios = rng.normal(0, 0.5, (6, ROW_COUNT)).astype("f4")

    profile = likelihood.profile_baseline(lambda block, rows: log_ratios[block, rows], block_edges)
    row_derivatives = likelihood.compute_row_derivatives(profile, block_edges)
    derivatives = CoefficientDerivatives.from_rows(lambda rows: values[:, rows], is_active, row_derivatives)

    log_likelihoods, *dense_derivatives = compute_dense_reference(
        outcome, likelihood.event_times, log_ratios.repeat(np.diff(block_edges), 0), profile.increments
    )
    np.testing.assert_allclose(profile.log_likelihoods, log_likelihoods.sum(1), rtol=1e-5)
    np.testing.assert_allclose(dense_derivatives[0].sum(1), 0, atol=1e-4)  # the increments maximise the likelihood
    score, weight = (np.add.reduceat(dense, block_edges[:-1]) for dense in dense_derivatives)
    window_sums = row_derivatives.sum_over_windows(is_active)
    np.testing.assert_allclose(window_sums, [is_active @ score, is_active @ weight], atol=1e-4)
    design = values[:, None] * is_active[..., None]
    centered = design - (design * weight).sum(2, keepdims=True) / weight.sum(1, keepdims=True)
    information = np.einsum("fbr,gbr,br->fg", centered, centered, weight)
    damping = np.diag(DAMPING * (design**2 * weight).sum((1, 2)))
    np.testing.assert_allclose(derivatives.score, (design * score).sum((1, 2)), atol=2e-4)
    np.testing.assert_allclose(derivatives.information, information + damping, atol=2e-4)


@settings(derandomize=True, deadline=None)
@given(
    arrays(
        "f4",
        st.integers(1, 40),
        elements=st.floats(-1e6, 1e6, width=32) | st.sampled_from([np.nan, -np.nan, 0, -0.0, 1]),
    )
)
def test_values_are_sorted_and_the_weights_of_equal_values_are_summed(values):
    is_observed = ~np.isnan(values)
    with configure_arithmetic():  # flushes denormal floats to zero
        order = argsort_float32(values)[: is_observed.sum()]
    assert sorted(order) == np.flatnonzero(is_observed).tolist()
    np.testing.assert_array_equal(values[order], np.sort(values[is_observed]))
    if is_observed.any():
        weight = 1.0 + order
        distribution, inverse = (
            EmpiricalDistribution.from_sorted_values(values[order], weight),
            np.unique(values[order], return_inverse=True)[1],
        )
        np.testing.assert_allclose(distribution.probabilities, np.bincount(inverse, weight) / weight.sum())
