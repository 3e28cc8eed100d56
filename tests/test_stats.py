"""The classical statistics against their definitions, on exit times that tie with each other and with entry times."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_outcome
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_estimators import estimate_aalen_johansen

from survpfn.stats.censoring import CensoringWeights
from survpfn.stats.concordance import compute_concordance, compute_harrell_concordance
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.curves import HazardCurves
from survpfn.stats.follow_up import compute_effective_size
from survpfn.stats.kaplan_meier import count_at_risk
from survpfn.stats.time_grid import compute_period_overlap

SEEDS = st.integers(0, 10**6)


def simulate_integer_times(seed, row_count=60):
    rng = np.random.default_rng(seed)
    entry = rng.integers(0, 4, row_count)
    x = rng.normal(size=(row_count, 2))
    return x, make_outcome(rng.random(row_count) < 0.6, entry + rng.integers(1, 7, row_count), entry)


def build_risk_sets(y, times):
    """Return whether each of `times` is in each row's (entry, time]: (times, rows)."""
    return (y.entry < times[:, None]) & (times[:, None] <= y.time)


@settings(max_examples=10)
@given(SEEDS)
def test_cox_score_and_information_equal_autograd_of_the_explicit_likelihood(seed):
    (x, y), coefficients = simulate_integer_times(seed), np.array([0.4, -0.7])
    risk_sets, events = torch.tensor(build_risk_sets(y, y.time), dtype=float), torch.tensor(y.event, dtype=float)

    def compute_log_likelihood(parameters):
        risk = torch.tensor(x) @ parameters
        return events @ (risk - (risk_sets @ risk.exp()).log())

    likelihood, point = PartialLikelihood(y), torch.tensor(coefficients)
    score, information = likelihood.compute_derivatives(x, coefficients)
    assert likelihood(x @ coefficients) == pytest.approx(compute_log_likelihood(point).item())
    np.testing.assert_allclose(score, torch.autograd.functional.jacobian(compute_log_likelihood, point), atol=1e-9)
    hessian = torch.autograd.functional.hessian(compute_log_likelihood, point)
    np.testing.assert_allclose(information, -hessian, atol=1e-9)


@settings(max_examples=20)
@given(SEEDS)
def test_concordance_counts_only_pairs_in_the_same_risk_set(seed):
    x, y = simulate_integer_times(seed)
    risk, cases, ones = x[:, 0].round(), np.flatnonzero(y.event), np.ones(len(x))
    event_times = y.time[cases]
    is_comparable = build_risk_sets(y, event_times) & ~((y.time == event_times[:, None]) & (y.event > 0))
    expected = ((1 + np.sign(risk[cases, None] - risk)) / 2)[is_comparable].mean()
    assert compute_concordance(y, risk, cases, ones, ones[:, None]) == pytest.approx(expected)
    assert compute_harrell_concordance(y, risk) == pytest.approx(expected)


@settings(max_examples=20)
@given(SEEDS)
def test_sorting_and_pairwise_concordance_agree_under_case_weights(seed):
    x, y = simulate_integer_times(seed)
    y, risk, ones = replace(y, weight=np.exp(x[:, 1])), x[:, 0].round(), np.ones(len(x))
    expected = compute_concordance(y, risk, np.flatnonzero(y.event), ones, ones[:, None])[0]
    assert compute_harrell_concordance(y, risk) == pytest.approx(expected)


@settings(max_examples=20)
@given(SEEDS)
def test_inverse_probability_weighted_events_sum_to_kaplan_meier(seed):
    """Satten and Datta (2001)."""
    _, y = simulate_integer_times(seed)
    times = np.unique(y.time)
    events = (y.time == times[:, None]) * y.event
    survival = np.cumprod(1 - events.sum(1) / build_risk_sets(y, times).sum(1))
    weighted_events = events @ CensoringWeights.estimate(y).exit_weights / len(y)
    np.testing.assert_allclose(weighted_events.cumsum(), 1 - survival, atol=1e-12)


@settings(max_examples=20)
@given(SEEDS)
def test_unstratified_weighted_incidence_equals_aalen_johansen(seed):
    x, y = simulate_integer_times(seed)
    y, times = replace(y, event=y.event * (1 + (x[:, 0] > 0)), weight=np.exp(x[:, 1])), np.arange(11.0)
    incidence = CensoringWeights.estimate(y).estimate_incidence(y, 2)
    np.testing.assert_allclose(incidence(times), estimate_aalen_johansen(y, 2, times), atol=1e-12)


@pytest.mark.parametrize(("weight", "expected"), [([5, 5, 5], 3), ([1, 3, 0], 1.6), ([0, 0], 0)])
def test_effective_size_equals_kish_formula(weight, expected):
    assert compute_effective_size(np.array(weight, float)) == pytest.approx(expected)


def test_float32_inputs_are_promoted_to_float64_without_a_warning():
    values = np.array([1, 2, 3], np.float32)
    assert count_at_risk(None, values, values, weight=values).dtype == np.float64
    assert compute_period_overlap(values, np.float32(4), values).dtype == np.float64


@pytest.mark.parametrize("start", [0, 0.5, np.array([0.2, 1, 2.5])])
def test_constant_hazards_give_the_exponential_distribution_with_two_knots(start):
    rates, end = np.array([[0.01, 0.3, 2.0], [0.02, 0.1, 0.5]]), 7  # (causes, rows)
    curves = HazardCurves([lambda times, rate=rate: np.outer(rate, times) for rate in rates], np.array([1.0, 4]), start)
    total_rate = rates.sum(0)
    event_probability, median = -np.expm1(-total_rate * (end - start)), start + np.log(2) / total_rate
    np.testing.assert_allclose(
        curves.compute_incidence(np.array([end]))[..., 0], rates / total_rate * event_probability
    )
    np.testing.assert_allclose(curves.compute_restricted_mean(end), event_probability / total_rate)
    np.testing.assert_allclose(curves.compute_median(end), [np.inf, *median[1:]])
