"""Error and coverage for each simulated structure, and the invariances of the explicit terms."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array
from scipy.stats import binom
from typer.testing import CliRunner

from survpfn import SurvPFN
from survpfn.benchmarks.simulations.variant_scenarios import VARIANT_SCENARIOS
from survpfn.benchmarks.truth.scoring import SCENARIOS, compute_baseline_error, generate_cases, score_survpfn
from survpfn.cli import app

# The project's targets for the mean error at 5,000 rows.
ERROR_TARGETS = {
    "very strong linear": 0.010,
    "U shape": 0.016,
    "top 2%": 0.010,
    "joint threshold": 0.020,
    "smooth two-way": 0.022,
    "three-way rule": 0.011,
    "early harm": 0.004,
    "contracts": 0.012,
    "three visits": 0.010,
    "skewed lab": 0.009,
    "lost at prediction": 0.025,
}
MIN_COVERAGE, MAX_COVERAGE = 0.85, 0.97  # the project's target for a 90% interval
REPLICATES = 8
TIMES = np.array([0.05, 0.3, 1])


@cache
def score_scenario(name, replicates):
    """Return the error and the coverage of each simulated cohort: 2 x (replicates,)."""
    seed = 1000 * list(ERROR_TARGETS).index(name)  # disjoint seeds make the scenarios independent
    return np.transpose([score_survpfn(case) for case in generate_cases(SCENARIOS[name], 5000, replicates, seed)])


def compute_coverage_bounds(cohort_count):
    """Return the target range, widened by the sampling error of a mean over `cohort_count` independent cohorts.

    A cohort's queries share its estimation errors, so they are not independent trials. For normal errors, the variance
    of one cohort's coverage p is at most p (1 - p) times the mean squared correlation between two queries' errors. We
    assume that this mean is at most 1/2, as for two independent errors: every scenario estimates a baseline and at
    least one effect. So a cohort counts as two Bernoulli trials, and the bounds are the 2.5% and 97.5% binomial
    quantiles at the two ends of the target. They do not depend on the observed results.
    """
    trial_count = 2 * cohort_count
    return binom.ppf([0.025, 0.975], trial_count, [MIN_COVERAGE, MAX_COVERAGE]) / trial_count


@pytest.mark.parametrize("name", ERROR_TARGETS)
def test_mean_error_meets_its_target(name):
    errors, _ = score_scenario(name, REPLICATES)
    assert errors.mean() <= ERROR_TARGETS[name]


# The bounds are 0.69 to 1 for 8 cohorts, and 0.79 to 0.992 for 64, about the fewest that give an upper bound below 1.
@pytest.mark.parametrize("replicates", [REPLICATES, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ERROR_TARGETS)
def test_coverage_of_each_scenario_is_within_the_target_range(name, replicates):
    _, coverages = score_scenario(name, replicates)
    lower, upper = compute_coverage_bounds(replicates)
    assert coverages.mean() >= lower
    assert coverages.mean() <= upper


def test_coverage_pooled_over_scenarios_is_within_the_target_range():
    coverages = np.concatenate([score_scenario(name, REPLICATES)[1] for name in ERROR_TARGETS])
    lower, upper = compute_coverage_bounds(len(coverages))
    assert upper < 1, "too few cohorts to detect over-coverage"
    assert coverages.mean() >= lower
    assert coverages.mean() <= upper


@pytest.mark.parametrize("name", [name for name in VARIANT_SCENARIOS if "linear" not in name and "lost" not in name])
def test_error_on_scenario_variants_is_below_half_that_of_cox(name):
    (case,) = generate_cases(SCENARIOS[name], 20_000, 1)
    assert score_survpfn(case).error < compute_baseline_error(case, "Cox") / 2


@pytest.mark.parametrize(("row_count", "replicates"), [(500, 12), (5000, 6)])
def test_error_is_close_to_cox_when_cox_is_correctly_specified(row_count, replicates):
    errors = [
        (score_survpfn(case).error, compute_baseline_error(case, "Cox"))
        for case in generate_cases(SCENARIOS["linear"], row_count, replicates)
    ]
    survpfn_error, cox_error = np.mean(errors, 0)
    assert survpfn_error < 1.1 * cox_error


@pytest.fixture(scope="module")
def mixed_cohort():
    """Return x, y and the predictions for a cohort that needs an interaction, a curve and a time window."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(2000, 4)), columns=list("abcd"))
    late_rate = np.exp(0.4 * x.a**2 + 1.2 * ((x.b > 0) & (x.c < 0.3)))
    early_rate, event_hazard = late_rate * np.exp(1.5 * (x.d > 0)), rng.exponential(size=2000)
    event_time = np.where(
        event_hazard < 0.1 * early_rate, event_hazard / early_rate, 0.1 + (event_hazard - 0.1 * early_rate) / late_rate
    )
    censoring_time = rng.uniform(0, 2, 2000)
    y = make_survival_array(event_time < censoring_time, np.minimum(event_time, censoring_time))
    model = SurvPFN().fit(x, y)
    assert {"curve", "interaction", "time window"} <= set(model.effects().kind)
    return x, y, model.predict_outputs(x[:200], ["survival", "interval"], TIMES)


def assert_predictions_match(model, x, times, expected):
    outputs = model.predict_outputs(x[:200], list(expected), times)
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, atol=5e-5)


def test_terms_are_invariant_to_order_units_and_signs(mixed_cohort):
    x, y, expected = mixed_cohort
    order, transformed = np.random.default_rng(1).permutation(len(x)), (x * [-1000, 3, -0.01, 1] + 7)[list("cadb")]
    assert_predictions_match(
        SurvPFN().fit(transformed.iloc[order], make_survival_array(y.event, 365 * y.time)[order]),
        transformed,
        365 * TIMES,
        expected,
    )


def test_terms_are_invariant_to_splitting_rows_and_scaling_weights(mixed_cohort):
    x, y, expected = mixed_cohort
    split_time = y.time * np.random.default_rng(1).uniform(0.1, 0.9, len(x))
    split_y = make_survival_array(np.r_[np.zeros(len(x), bool), y.event], np.r_[split_time, y.time])
    assert_predictions_match(
        SurvPFN().fit(pd.concat([x, x]), split_y, np.r_[0 * split_time, split_time]), x, TIMES, expected
    )
    assert_predictions_match(SurvPFN().fit(x, y, sample_weight=np.full(len(x), 8)), x, TIMES, expected)


def test_terms_round_trip_through_a_model_file(mixed_cohort, tmp_path):
    x, y, expected = mixed_cohort
    SurvPFN().fit(x, y).save(tmp_path / "m.model")
    assert_predictions_match(SurvPFN.load(tmp_path / "m.model"), x, TIMES, expected)


def test_error_meets_its_target_under_left_truncation():
    (case,) = generate_cases(SCENARIOS["three-way rule"], 20_000, 1)
    outcome = case.cohort.outcome
    entry = np.random.default_rng(1).uniform(-0.5, 1, len(outcome)).clip(0) * np.median(outcome.time)
    is_enrolled = entry < outcome.time
    model = SurvPFN().fit(case.cohort.x[is_enrolled], outcome.to_records()[is_enrolled], entry[is_enrolled])
    assert (
        case.average_scored_values(np.abs(model.predict_survival(case.queries, case.times) - case.truth))
        < ERROR_TARGETS["three-way rule"]
    )


def test_benchmark_reports_the_error_ratio_to_the_best_baseline(monkeypatch):
    monkeypatch.setattr("survpfn.benchmarks.truth.scoring.SIZES", (300,))
    result = CliRunner().invoke(app, ["benchmark", "truth", "U shape", "--replicates", "1"])
    header, _, row = ([cell.strip() for cell in line.strip("|").split("|")] for line in result.stdout.splitlines())
    cells = dict(zip(header, row, strict=True))
    best_error = min(float(cells[name]) for name in ("Cox", "Spline Cox", "Forest", "Boosting"))
    assert float(cells["Against the best"]) == pytest.approx(float(cells["Error"]) / best_error, abs=0.01)
