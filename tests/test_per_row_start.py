"""`given`, `times` and `horizon` with one value for each row."""

from dataclasses import replace

import numpy as np
import pytest
from sksurv.functions import StepFunction
from sksurv.nonparametric import kaplan_meier_estimator

from survpfn import SurvPFN, SurvPFNError, UnsupportedTimeWarning
from survpfn.benchmarks.simulations import own_start
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS
from survpfn.model import fitted

YEARS, AGES = own_start.YEARS, np.array([52, 70.5, 60, 60, 74, 55.25, 66])
OUTPUTS = ["risk", "survival", "cumulative_hazard", "interval", "incidence", "median", "rmst"]


@pytest.fixture(scope="module")
def age_scale_cohort():
    return own_start.simulate_age_scale_cohort(np.random.default_rng(0), RISK_FUNCTIONS["curved"])


@pytest.fixture(scope="module", params=[1, 2], ids=["one cause", "two causes"])
def model(request, age_scale_cohort):
    cause = age_scale_cohort.outcome.event * (1 + np.arange(len(age_scale_cohort)) % request.param)
    return SurvPFN().fit(age_scale_cohort.x, replace(age_scale_cohort.outcome, event=cause))


def test_every_output_matches_the_single_row_prediction(age_scale_cohort, model, monkeypatch):
    monkeypatch.setattr(fitted, "ROWS_PER_CHUNK_WITH_ROW_TIMES", 3)
    x = age_scale_cohort.x[: len(AGES)].assign(b=[0.3, np.nan, -1, 2, np.nan, 0, 1])
    batch = model.predict_outputs(x, OUTPUTS, YEARS, AGES, horizon=10, elapsed=True)
    for row, age in enumerate(AGES):
        single_row = model.predict_outputs(x[row : row + 1], OUTPUTS, age + YEARS, age, horizon=age + 10)
        for name, values in single_row.items():
            batch_row = np.take(batch[name], [row], axis=max(values.ndim - 2, 0))
            np.testing.assert_allclose(batch_row, values, rtol=1e-4, atol=1e-5, err_msg=name)


def test_elapsed_times_equal_per_row_absolute_times(age_scale_cohort, model):
    x = age_scale_cohort.x[: len(AGES)]
    expected = model.predict_survival(x, AGES[:, None] + YEARS, AGES)
    np.testing.assert_array_equal(model.predict_survival(x, YEARS, AGES, elapsed=True), expected)


def test_null_model_matches_left_truncated_kaplan_meier(age_scale_cohort):
    empty_table, outcome = age_scale_cohort.x[[]], age_scale_cohort.outcome
    lower, upper = (
        SurvPFN().fit(empty_table, outcome).predict_survival_interval(empty_table[:7], YEARS, 0.68, AGES, elapsed=True)
    )
    curve = StepFunction(*kaplan_meier_estimator(outcome.event > 0, outcome.time, outcome.entry))
    expected = np.array([curve(age + YEARS) / curve(age) for age in AGES])
    assert ((lower < expected) & (expected < upper)).all()  # within one standard error


def test_unsupported_start_or_time_gives_nan_only_in_its_row(age_scale_cohort, model):
    with pytest.warns(UnsupportedTimeWarning, match="start of 2 row.*row 1"):
        survival = model.predict_survival(age_scale_cohort.x[:4], YEARS, [60, 20, 83, 120], elapsed=True)
    assert np.isnan(survival).tolist() == [[False, False], [True, True], [False, True], [True, True]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: model.predict(x, given=[60, 61]), "given has 2 values but X has 3 rows"),
        (lambda model, x: model.predict(x, given=[60, np.nan, 61]), "given must be finite.* nan at position 1"),
        (lambda model, x: model.predict(x, given=[60, 61, -1]), "-1.0 at position 2"),
        (lambda model, x: model.predict_survival(x, [[70], [71]], 60), "times has 2 rows but X has 3"),
        (lambda model, x: model.predict_rmst(x, 65, [60, 70, 61]), "Row 1: The horizon 65 is before the start 70"),
    ],
)
def test_invalid_start_error_names_its_row(age_scale_cohort, model, call, message):
    with pytest.raises(SurvPFNError, match=message):
        call(model, age_scale_cohort.x[:3])
