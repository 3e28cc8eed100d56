"""The metrics and estimators against scikit-survival, and against analytic values."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_outcome
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_estimators import estimate_aalen_johansen
from scipy import optimize
from sksurv import metrics, nonparametric
from sksurv.linear_model import CoxPHSurvivalAnalysis

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.metrics import IPCWScorer
from survpfn.stats.censoring import CensoringWeights
from survpfn.stats.concordance import compute_concordance
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.kaplan_meier import estimate_censoring_curve, estimate_kaplan_meier

TIMES = np.linspace(0.25, 1.25, 7)


def simulate_exponential(seed, row_count=150, decimals=1, max_censoring_time=3.0, competing_rate=1e-9):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2))
    latent_times = np.stack(
        [
            rng.uniform(0, max_censoring_time, row_count),
            rng.exponential(np.exp(-x[:, 0])),
            rng.exponential(1 / competing_rate, row_count),
        ]
    )
    return x, make_outcome(latent_times.argmin(0), latent_times.min(0).round(decimals))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([1, 8]), st.sampled_from([2.0, 6.0]))
def test_metrics_equal_scikit_survival(seed, decimals, max_censoring_time):
    _, train = simulate_exponential(seed, 400, decimals, max_censoring_time)
    x, test = simulate_exponential(seed + 1, 150, decimals, max_censoring_time)
    test = make_outcome(test.event * (test.time < 1.3), np.minimum(test.time, 1.3))
    risk, scorer = x[:, 0].round(1), IPCWScorer.from_train_censoring(train, test)
    incidence, y = -np.expm1(-np.exp(risk)[:, None] * TIMES), (train.to_records(), test.to_records())
    assert scorer.compute_concordance(risk, 1.2)[0] == pytest.approx(metrics.concordance_index_ipcw(*y, risk, 1.2)[0])
    assert scorer.compute_integrated_brier_score(incidence, TIMES)[0] == pytest.approx(
        metrics.integrated_brier_score(*y, 1 - incidence, TIMES)
    )
    assert scorer.compute_auc(risk, 0.75)[0] == pytest.approx(metrics.cumulative_dynamic_auc(*y, risk, [0.75])[0][0])
    harrell_c = metrics.concordance_index_censored(test.event > 0, test.time, risk)[0]
    assert IPCWScorer.from_equal_weights(test).compute_concordance(risk, np.inf)[0] == pytest.approx(harrell_c)


def test_bootstrap_weights_equal_repeated_rows():
    x, y = simulate_exponential(0)
    bootstrap_weights = np.random.default_rng(0).poisson(1, (len(y), 1))
    rows, scorer, risk = (
        np.repeat(np.arange(len(y)), bootstrap_weights[:, 0]),
        IPCWScorer.from_test_censoring(y),
        x[:, 0],
    )
    repeated = scorer.select_rows(rows)
    assert scorer.compute_concordance(risk, 1, bootstrap_weights) == pytest.approx(
        repeated.compute_concordance(risk[rows], 1)
    )
    assert scorer.compute_auc(risk, 1, bootstrap_weights) == pytest.approx(repeated.compute_auc(risk[rows], 1))


def test_product_limit_estimates_equal_scikit_survival():
    _, y = simulate_exponential(0, 400, 2, competing_rate=0.5)
    y = y[y.time > 0]
    times, incidence = nonparametric.cumulative_incidence_competing_risks(y.event, y.time)
    np.testing.assert_allclose(estimate_aalen_johansen(y, 2, times), incidence[2], atol=1e-12)
    np.testing.assert_allclose(CensoringWeights.estimate(y).estimate_incidence(y, 2)(times), incidence[2], atol=1e-12)
    entry = y.time * np.random.default_rng(0).random(len(y)) * (np.arange(len(y)) % 2)
    times, survival = nonparametric.kaplan_meier_estimator(y.event > 0, y.time, entry)
    np.testing.assert_allclose(estimate_kaplan_meier(y.time, y.event, entry)(times), survival, atol=1e-12)


def test_weighted_metrics_are_unbiased_under_censoring_left_truncation_and_competing_risks():
    """Each tolerance is at most about four standard errors of a proportion of 12,000 rows, which is at most 0.0046."""
    rng, row_count, max_cases = np.random.default_rng(0), 12000, 1500
    x = rng.normal(size=row_count)
    total_rate = np.exp(x) + 0.5
    event_time = rng.exponential(1 / total_rate)
    cause = np.where(rng.random(row_count) < np.exp(x) / total_rate, 1, 2)
    entry = rng.uniform(0, 0.8, row_count) * (rng.random(row_count) < 0.6)
    censoring_time = rng.uniform(0, 2.5, row_count)
    exit_time, true_risk = np.minimum(event_time, censoring_time), np.exp(x) / total_rate * -np.expm1(-total_rate)
    is_enrolled, is_case = exit_time > entry, (event_time <= 1) & (cause == 1)
    scorer = IPCWScorer.from_test_censoring(
        make_outcome(cause * (event_time <= censoring_time), exit_time, entry)[is_enrolled]
    )
    risk = true_risk[is_enrolled]
    expected_brier = np.mean((is_case - true_risk) ** 2)
    assert scorer.compute_brier_score(risk[:, None], np.array([1.0]))[0, 0] == pytest.approx(expected_brier, abs=0.006)
    expected_c = IPCWScorer.from_equal_weights(make_outcome(cause, event_time)).compute_concordance(
        x, 1, None, max_cases
    )
    assert scorer.compute_concordance(x[is_enrolled], 1, None, max_cases) == pytest.approx(expected_c, abs=0.015)
    expected_benefit = np.mean((true_risk >= 0.4) * (is_case - ~is_case * 0.4 / 0.6))
    assert scorer.compute_net_benefit(risk, 1, np.array([0.4]))[0] == pytest.approx(expected_benefit, abs=0.015)
    assert scorer.compute_cox_spline_ici(risk, 1) < 0.02
    assert scorer.compute_cox_spline_ici(risk / 2, 1) == pytest.approx(risk.mean() / 2, abs=0.02)


def test_concordance_treats_an_earlier_competing_event_as_a_control():
    # The case at time 2 is concordant with the competing event at time 1, and discordant with the row at time 3.
    assert (
        IPCWScorer.from_equal_weights(make_outcome([2, 1, 0, 0], [1, 2, 3, 1.5])).compute_concordance(
            np.array([0, 1, 2, -5]), 9
        )
        == 0.5
    )


def test_cox_fit_equals_scikit_survival():
    x, y = simulate_exponential(0)
    reference, likelihood = CoxPHSurvivalAnalysis(alpha=3).fit(x, y.to_records()), PartialLikelihood(y)
    coefficients = likelihood.fit_coefficients(x, 3)
    np.testing.assert_allclose(coefficients, reference.coef_, atol=1e-5)
    np.testing.assert_allclose(
        likelihood.estimate_baseline_hazard(x @ coefficients)(TIMES), reference.cum_baseline_hazard_(TIMES), atol=1e-5
    )


def test_left_truncated_cox_fit_maximises_the_explicit_likelihood():
    x, y = simulate_exponential(0, decimals=8)
    entry = y.time * np.random.default_rng(0).random(len(y))
    risk_sets = (entry < y.time[:, None]) & (y.time >= y.time[:, None])
    expected = optimize.minimize(lambda beta: -y.event @ (x @ beta - np.log(risk_sets @ np.exp(x @ beta))), [0, 0]).x
    coefficients = PartialLikelihood(make_outcome(y.event, y.time, entry)).fit_coefficients(x, 1e-9)
    np.testing.assert_allclose(coefficients, expected, atol=1e-4)


def test_landmark_selects_the_current_row_and_the_final_outcome_of_each_subject():
    visits = make_outcome([1, 0, 0, 0, 1, 1], [9, 2, 5, 4, 8, 1], np.array([5, 0, 2, 0, 6, 0]))
    rows, y = Cohort.from_data(pd.DataFrame(index=range(6)), visits, np.array([0, 0, 0, 1, 1, 2])).select_at_landmark(2)
    # Subject 1 is unobserved from 4 to 6, so it is censored at 4. Subject 2 has its event before the landmark.
    assert rows.tolist() == [2, 3]
    assert y.time.tolist() == [9, 4]
    assert y.event.tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_integer_case_weights_equal_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    x, multiplicity = rng.normal(size=(80, 2)), rng.integers(0, 4, 80)
    entry = rng.integers(0, 3, 80).astype(float)
    weighted = Outcome(entry, entry + rng.integers(1, 9, 80), rng.integers(0, 3, 80), multiplicity / 7)
    rows, times = np.repeat(np.arange(80), multiplicity), np.arange(12.0)
    repeated = Outcome(entry[rows], weighted.time[rows], weighted.event[rows])

    def compute_statistics(y, x):
        cases, ones = np.flatnonzero(y.event == 1), np.ones(len(y))
        return np.concatenate(
            [
                estimate_kaplan_meier(y.time, y.event, y.entry, y.weight)(times),
                estimate_censoring_curve(y.time, y.event, y.entry, y.weight)(times),
                CensoringWeights.estimate(y).estimate_incidence(y, 2)(times),
                PartialLikelihood(y).fit_coefficients(x, 0),
                PartialLikelihood(y).estimate_baseline_hazard(x[:, 0])(times),
                compute_concordance(y, x[:, 0], cases, ones, ones[:, None]),
            ]
        )

    np.testing.assert_allclose(compute_statistics(weighted, x), compute_statistics(repeated, x[rows]), atol=1e-5)
