"""Case-cohort and survey samples, whose rows have unequal sampling probabilities."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from sksurv.functions import StepFunction
from sksurv.nonparametric import kaplan_meier_estimator

from survpfn import SurvPFN, SurvPFNError
from survpfn.benchmarks.designs import sampled as sampled_benchmark
from survpfn.benchmarks.simulations import sampled
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS

TIMES = sampled.TIMES


@pytest.fixture(scope="module")
def sample():
    return sampled.simulate_case_cohort(np.random.default_rng(0), RISK_FUNCTIONS["curved"], 4000)


def fit_and_predict_bounds(x, y, **arguments):
    return np.array(SurvPFN().fit(x, y, **arguments).predict_survival_interval(x[:50], TIMES))


@pytest.mark.parametrize("factor", [1e-6, 8, 1e9])
def test_predictions_are_invariant_to_a_constant_weight_factor(sample, factor):
    x, weight = sample.x.mask(np.random.default_rng(0).random(sample.x.shape) < 0.015), sample.outcome.weight
    assert x[:50].isna().any(axis=None)
    scaled = fit_and_predict_bounds(x, sample.y, sample_weight=weight * factor)
    np.testing.assert_allclose(scaled, fit_and_predict_bounds(x, sample.y, sample_weight=weight), atol=2e-5)


def test_equal_weights_equal_no_weights_and_zero_weight_excludes_the_row(sample):
    row_mask = np.arange(len(sample)) < 700
    weighted = fit_and_predict_bounds(sample.x, sample.y, sample_weight=8 * row_mask)
    np.testing.assert_allclose(weighted, fit_and_predict_bounds(sample.x[row_mask], sample.y[row_mask]), atol=2e-5)


@pytest.mark.peers
def test_null_model_matches_weighted_kaplan_meier(sample):
    from lifelines import KaplanMeierFitter

    empty_table, outcome = sample.x[[]], sample.outcome
    survival = SurvPFN().fit(empty_table, outcome).predict_survival(empty_table[:1], TIMES)[0]
    with pytest.warns(RuntimeWarning, match="not integers"):
        reference = KaplanMeierFitter().fit(outcome.time, outcome.event, weights=outcome.weight)
    # Smoothing moves the curve by less than the whole cohort's standard error, sqrt(0.2 * 0.8 / 4000).
    np.testing.assert_allclose(survival, reference.predict(TIMES), atol=0.006)


@pytest.mark.filterwarnings("ignore:It looks like your weights")
@pytest.mark.peers
def test_null_model_incidence_matches_weighted_aalen_johansen(sample):
    from lifelines import AalenJohansenFitter

    cause = sample.outcome.event * np.where(sample.x.a > 0.5, 2, 1)
    outcome, empty_table = replace(sample.outcome, event=cause), sample.x[[]]
    for code, incidence in (
        SurvPFN().fit(empty_table, outcome).predict_cumulative_incidence(empty_table[:1], TIMES).items()
    ):
        reference = AalenJohansenFitter(calculate_variance=False).fit(outcome.time, cause, code, weights=outcome.weight)
        np.testing.assert_allclose(incidence[0], reference.predict(TIMES), atol=0.006)


def test_wilms_tumour_case_cohort_recovers_the_full_cohort_risk():
    full_cohort, in_subcohort = sampled_benchmark.load_nwtco()
    case_cohort = sampled.select_case_cohort_sample(full_cohort, in_subcohort)
    risk = (
        1
        - SurvPFN()
        .fit(case_cohort.x, case_cohort.outcome)
        .predict_survival(case_cohort.x, sampled_benchmark.FIVE_YEARS)[:, 0]
    )
    observed = 1 - StepFunction(*kaplan_meier_estimator(full_cohort.outcome.event > 0, full_cohort.outcome.time))(
        sampled_benchmark.FIVE_YEARS[0]
    )
    assert np.average(risk, weights=case_cohort.outcome.weight) == pytest.approx(observed, abs=0.01)


def test_score_weights_each_pair_by_the_product_of_its_weights(sample):
    model, weight = SurvPFN().fit(sample.x, sample.outcome), np.random.default_rng(0).integers(4, size=200)
    x, y, copies = sample.x[:200], sample.y[:200], np.arange(200).repeat(weight)
    with pytest.raises(SurvPFNError, match=r"sample_weight is None.*\(ones for a simple random sample\)"):
        model.score(x, y)
    expected = model.score(x.iloc[copies], y[copies], sample_weight=np.ones(len(copies)))
    assert model.score(x, pd.DataFrame(y).assign(sample_weight=weight)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda weight, y: np.append(weight[:-1], -1), "'sample_weight', row 299: -1.0 is negative"),
        (lambda weight, y: np.append(np.nan, weight[1:]), "'sample_weight', row 0: nan is missing"),
        (lambda weight, y: weight * np.inf, "row 0: inf is infinite"),
        (lambda weight, y: weight[1:], "299 rows but y has 300"),
        (lambda weight, y: ["heavy"] * len(weight), "one plain number per row"),
        (lambda weight, y: weight * ~y.event, "Every event has a sample_weight of zero"),
    ],
)
def test_invalid_weight_raises_a_specific_error(cohort, corrupt_input, message):
    x, y = cohort
    with pytest.raises(SurvPFNError, match=message):
        SurvPFN().fit(x, y, sample_weight=corrupt_input(np.ones(len(y)), y))


def test_unsupported_designs_and_recipes_reject_weights(cohort):
    (x, y), weight = cohort, np.arange(300) % 3 + 1
    with pytest.raises(SurvPFNError, match="Interval censoring cannot be combined with sample_weight"):
        SurvPFN().fit(x, pd.DataFrame({"lower": y.time, "upper": y.time + 1}), sample_weight=weight)
    with pytest.raises(SurvPFNError, match=r"paper's .* weights"):
        SurvPFN(ROOT / "tests/fixtures/v1/paper.safetensors").fit(x, y, sample_weight=weight)
