"""Interval censoring."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from survpfn import SurvPFN, SurvPFNError
from survpfn.app.designs.interval.scoring import IntervalCensoredCoxModel, IntervalScorer
from survpfn.benchmarks.designs import interval as interval_benchmark
from survpfn.benchmarks.simulations import interval as benchmark
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS, sample_covariates
from survpfn.data.datasets.examples import load_breast_cosmesis
from survpfn.data.designs.censoring_intervals import Intervals, is_interval_censored
from survpfn.model.designs.interval.fit import build_working_rows

LINEAR, TIMES = RISK_FUNCTIONS["linear"], benchmark.TIMES
EMPTY_ROW = pd.DataFrame(index=[0])


def build_intervals(*pairs):
    return pd.DataFrame(pairs, columns=["lower", "upper"])


def censor_at_visits(onset, visits):
    visits = np.array([0, *visits, np.inf])
    after = np.searchsorted(visits, onset)
    return pd.DataFrame({"lower": visits[after - 1], "upper": visits[after]})


@pytest.fixture(scope="module")
def study():
    return benchmark.simulate_interval_censoring(np.random.default_rng(0), LINEAR, visit_count=2, size=600)


@pytest.fixture(scope="module")
def fitted(study):
    return SurvPFN().fit(*study)


@pytest.fixture(scope="module")
def new_x():
    return sample_covariates(np.random.default_rng(1), 100)


@settings(max_examples=25)
@given(st.floats(0, 1), st.floats(0.01, 1), st.floats(0.05, 8))
def test_working_rows_match_the_gradient_and_curvature_of_the_interval_likelihood(lower, width, rate):
    def compute_log_likelihood(shift):
        return np.log(np.exp(-rate * np.exp(shift) * lower) - np.exp(-rate * np.exp(shift) * (lower + width)))

    intervals = Intervals(np.zeros(1), np.array([lower]), np.array([lower + width]))
    _, rows = build_working_rows(intervals, np.arange(3.0), np.full((1, 2), rate))
    events, expected = rows.weight @ rows.event, rate * rows.weight @ (rows.time - rows.entry)
    below, center, above = compute_log_likelihood(np.array([-1e-3, 0, 1e-3]))
    assert events - expected == pytest.approx((above - below) / 2e-3, abs=1e-4)
    assert -expected == pytest.approx((above - 2 * center + below) / 1e-6, abs=1e-4)
    assert ((lower < rows.time) & (rows.time <= lower + width))[rows.event > 0].all()


def test_null_model_intervals_contain_the_turnbull_estimate():
    x, y = load_breast_cosmesis()
    months, turnbull = interval_benchmark.COSMESIS_MONTHS, interval_benchmark.COSMESIS_TURNBULL
    assert IntervalCensoredCoxModel(x[[]], Intervals.parse(y)).predict_survival(EMPTY_ROW, months, 0)[
        0
    ] == pytest.approx(turnbull, abs=0.002)
    lower, upper = SurvPFN().fit(x[[]], y).predict_survival_interval(EMPTY_ROW, months)
    assert ((lower < turnbull) & (turnbull < upper)).all()


def test_common_visit_times_match_observed_fractions_with_wider_intervals_between():
    rng = np.random.default_rng(0)
    onset = np.where(rng.random(5000) < 0.3, rng.uniform(2, 3, 5000), rng.exponential(12, 5000))
    y, visits = censor_at_visits(onset, [2, 3, 8, 10]), np.array([2, 3, 8, 10])
    model = SurvPFN().fit(y[[]], y)
    # Turnbull's estimate is then the observed fraction, with a standard error of up to 0.007.
    assert model.predict_survival(EMPTY_ROW, visits)[0] == pytest.approx((onset[:, None] > visits).mean(0), abs=0.007)
    lower, upper = model.predict_survival_interval(EMPTY_ROW, [3, 5.5, 8])
    before, between, after = (upper - lower)[0]
    assert between > 2 * max(before, after)


def test_current_status_fit_has_under_half_the_error_of_midpoint_imputation(new_x):
    x, y = benchmark.simulate_interval_censoring(np.random.default_rng(0), LINEAR, visit_count=1, size=2000)
    truth, has_event = benchmark.compute_true_survival(new_x, LINEAR, TIMES), np.isfinite(y.upper)
    midpoints = pd.DataFrame({"event": has_event, "time": (y.upper / 2).where(has_event, y.lower)})
    interval_error, midpoint_error = (
        np.abs(SurvPFN().fit(x, target).predict_survival(new_x, TIMES) - truth).mean() for target in (y, midpoints)
    )
    assert interval_error < midpoint_error / 2


def test_exact_times_match_the_right_censored_fit(cohort, model):
    x, y = cohort
    exact = SurvPFN().fit(x, pd.DataFrame({"lower": y.time, "upper": np.where(y.event, y.time, np.nan)}))
    assert exact.predict_survival(x, [200, 600]) == pytest.approx(model.predict_survival(x, [200, 600]), abs=0.002)
    assert exact.score(
        x, build_intervals(*zip(y.time, np.where(y.event, y.time, np.inf), strict=True))
    ) == pytest.approx(exact.score(x, y))


def test_exact_left_censored_and_left_truncated_rows_can_be_mixed():
    rng = np.random.default_rng(0)
    entry, onset = rng.choice([0, 0.5, 1], 6000), rng.exponential(1, 6000)
    entry, onset = entry[onset > entry], onset[onset > entry]
    visit, exact = entry + rng.uniform(0.1, 2, len(entry)), rng.random(len(entry)) < 0.2
    lower, upper = np.where(onset > visit, visit, np.nan), np.where(onset > visit, np.nan, visit)
    y = build_intervals(*zip(np.where(exact, onset, lower), np.where(exact, onset, upper), strict=True))
    survival = SurvPFN().fit(y[[]], y, entry=entry).predict_survival(EMPTY_ROW, TIMES)[0]
    assert survival == pytest.approx(np.exp(-TIMES), abs=0.03)  # two standard errors of the earliest


def test_saved_intervals_are_invariant_to_order_and_unit(study, fitted, new_x, tmp_path):
    x, y = study
    SurvPFN().fit(x.iloc[::-1, ::-1], y[::-1] * 365).save(tmp_path / "model")
    other = SurvPFN.load(tmp_path / "model").predict_survival_interval(new_x, TIMES * 365)
    assert np.array(other) == pytest.approx(np.array(fitted.predict_survival_interval(new_x, TIMES)), abs=0.002)


def test_y_accepts_records_and_polars():
    y = build_intervals((1, 2), (3, np.nan), (np.nan, 4))
    for other in (y.to_records(index=False), pl.from_pandas(y)):
        assert is_interval_censored(other)
        assert Intervals.parse(other).upper.tolist() == [2, np.inf, 4]


def test_log_loss_uses_interval_probabilities_and_concordance_uses_ordered_pairs():
    y = build_intervals((0, 1), (1, 3), (2, 2), (4, np.inf))
    scoring, rate = IntervalScorer(y, 0), 0.5
    risk = np.tile(1 - np.exp(-rate * scoring.edges), (1, 4, 1))
    losses = scoring.compute_losses(risk, np.arange(4), scoring.edges)[:, 0]
    probabilities = [
        1 - np.exp(-rate),
        np.exp(-rate) - np.exp(-3 * rate),
        4 * rate * np.exp(-2 * rate),
        np.exp(-4 * rate),
    ]
    assert losses == pytest.approx(-np.log(probabilities), abs=0.011)  # every curve gains a hazard of 0.01
    # The second and third rows have no order. Of the other five pairs, this gets only the first two rows wrong.
    assert Intervals.parse(y).compute_interval_concordance(np.array([3, 4, 2, 1])) == pytest.approx(4 / 5)


@pytest.mark.parametrize(
    ("y", "keywords", "message"),
    [
        (build_intervals((1, 2), (5, 3)), {}, "Row 1: the lower bound 5 is above the upper bound 3"),
        (build_intervals((1, 2), (None, None)), {}, "Row 1: both bounds are missing"),
        (build_intervals((1, 2), (-1, 3)), {}, "'lower', row 1: -1.0 is negative"),
        (build_intervals((1, 2), (1, 3)), {"entry": [0, 2]}, "Row 1: the lower bound 1 is before the entry 2"),
        (build_intervals((1, None), (2, np.inf)), {}, "no event was seen"),
        (build_intervals((0, 2), (None, 3)), {}, "ever seen without the event"),
        (build_intervals((1, 2), (1, 3)), {"sample_weight": [1, 2]}, "combined with sample_weight"),
        (build_intervals((1, 2), (1, 3)).assign(event=[1, 2]), {}, "an event column"),
    ],
)
def test_invalid_cohort_raises_a_specific_error(y, keywords, message):
    with pytest.raises(SurvPFNError, match=message):
        SurvPFN().fit(y[[]], y, **keywords)
