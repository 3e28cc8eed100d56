"""Forecasts from repeated visits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from sksurv.nonparametric import kaplan_meier_estimator

from survpfn import SurvPFN, SurvPFNError
from survpfn.benchmarks.designs import visits as visits_benchmark
from survpfn.benchmarks.simulations import visits
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS
from survpfn.common.errors import InputError

START, TIMES = visits.LANDMARK, visits.LANDMARK + visits.HORIZON_OFFSETS


@pytest.fixture(scope="module")
def study():
    return visits.simulate_visits(np.random.default_rng(0), RISK_FUNCTIONS["linear"], 600)[0]


def repeat_final_outcome(study):
    outcome = study.outcome
    y = pd.DataFrame({"event": outcome.event, "time": outcome.time, "entry": outcome.entry, "subject": study.subject})
    return y.assign(**y.groupby("subject")[["event", "time"]].transform("last"))


@pytest.fixture(scope="module")
def long_form(study):
    return repeat_final_outcome(study)


@pytest.fixture(scope="module")
def model(study):
    return SurvPFN().fit(study.x, study.outcome, subject=study.subject)


def select_current_visits(model, cohort, landmark=START):
    return model.with_history(cohort.x, cohort.subject, cohort.entry).iloc[cohort.select_at_landmark(landmark)[0]]


def estimate_kaplan_meier(time, event, times):
    step_times, survival = kaplan_meier_estimator(np.asarray(event) > 0, np.asarray(time))
    return np.append(1.0, survival)[np.searchsorted(step_times, times, "right")]


def estimate_landmark_survival(cohort, landmark, times):
    landmark_outcome = cohort.select_at_landmark(landmark)[1]
    return estimate_kaplan_meier(landmark_outcome.time, landmark_outcome.event, times)


def test_pbcseq_mean_forecast_matches_kaplan_meier_and_held_covariates_overestimate():
    cohort, start, end = visits_benchmark.load_pbcseq(), visits_benchmark.PBC_LANDMARK, visits_benchmark.PBC_HORIZON[0]
    observed, means = estimate_landmark_survival(cohort, start, end), {}
    for covariates in ("forecast", "held"):
        model = SurvPFN(covariates=covariates).fit(cohort.x, cohort.outcome, subject=cohort.subject)
        current_visits = select_current_visits(model, cohort, start)
        means[covariates] = [
            model.predict_survival(x, end, start).mean() for x in (current_visits, current_visits[cohort.x.columns])
        ]
    assert means["forecast"] == pytest.approx([observed] * 2, abs=0.03)  # with each patient's history, and without
    assert min(means["held"]) > observed + 0.03


@pytest.mark.parametrize("step", [1e-9, 0.5])
def test_null_model_matches_kaplan_meier_from_each_landmark(step):
    """At the size and the bound of the same check without visits, in test_estimator.py."""
    study = visits.simulate_visits(np.random.default_rng(0), RISK_FUNCTIONS["linear"], 3000)[0]
    y, empty_table = repeat_final_outcome(study).assign(time=lambda y: np.ceil(y.time / step) * step), study.x[[]]
    model, last = SurvPFN().fit(empty_table, y), y.groupby("subject").last()
    for start in (0, 1.25, 3):
        times = start + np.array([0.5, 1, 2.5])
        expected = estimate_kaplan_meier(last.time, last.event, times) / estimate_kaplan_meier(
            last.time, last.event, start
        )
        np.testing.assert_allclose(model.predict_survival(empty_table[:1], times, start)[0], expected, atol=0.015)


@pytest.mark.parametrize("start", [0, 2, 4.5])
def test_null_model_interval_width_matches_greenwood_at_each_landmark(study, start):
    landmark_outcome, empty_table = study.select_at_landmark(start)[1], study.x[[]]
    model = SurvPFN().fit(empty_table, study.outcome, subject=study.subject)
    step_times, _, bounds = kaplan_meier_estimator(
        landmark_outcome.event > 0, landmark_outcome.time, conf_level=0.9, conf_type="log-log"
    )
    expected_width = np.ptp(bounds[:, np.searchsorted(step_times, start + 1, "right") - 1])
    lower, upper = model.predict_survival_interval(empty_table[:1], start + 1, given=start)
    # From 0.87 to 1.32 times the right width, a 90% interval covers 85% to 97%.
    assert 0.87 < (upper - lower).item() / expected_width < 1.32


def test_forecasts_are_invariant_to_layout_order_labels_unit_and_equal_weights(study, long_form, model):
    order = np.random.default_rng(0).permutation(len(study))
    y = long_form.assign(time=long_form.time * 365, entry=long_form.entry * 365, sample_weight=8)
    x, y = study.x.iloc[order], y.assign(subject="P" + y.subject.astype(str)).iloc[order]
    other = SurvPFN().fit(x, y)
    current_visits = other.with_history(x, y.subject, y.entry).loc[select_current_visits(model, study).index]
    expected = model.predict_survival_interval(select_current_visits(model, study), TIMES, given=START)
    actual = other.predict_survival_interval(current_visits, TIMES * 365, given=START * 365)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_visits_at_or_after_the_end_of_follow_up_are_excluded(study, long_form, model):
    last = long_form.drop_duplicates("subject").assign(entry=lambda y: y.time + y.index % 2)
    other = SurvPFN().fit(pd.concat([study.x, study.x.loc[last.index] + 9]), pd.concat([long_form, last]))
    np.testing.assert_array_equal(other.predict(study.x, given=START), model.predict(study.x, given=START))


def test_history_uses_only_earlier_visits_and_carries_observations_forward(study, model):
    x = study.x.assign(a=study.x.a.mask(study.x.index % 3 == 1))
    early = study.entry <= START
    full_history = model.with_history(x, study.subject, study.entry)
    pd.testing.assert_frame_equal(
        model.with_history(x[early], study.subject[early], study.entry[early]), full_history[early]
    )
    pd.testing.assert_series_equal(full_history.a, x.a.groupby(study.subject).ffill())
    latest = full_history[early].groupby(study.subject[early]).tail(1)
    pd.testing.assert_frame_equal(model.at_landmark(x, study.subject, study.entry, START), latest)
    assert model.predict_survival(model.at_landmark(x[:0], [], [], START), TIMES, START).shape == (0, 3)


def test_first_visit_requires_no_history_columns(study, model):
    current_visits = select_current_visits(model, study, 0)
    np.testing.assert_array_equal(
        model.predict_survival(current_visits[study.x.columns], 2), model.predict_survival(current_visits, 2)
    )


def test_marker_trend_effect_is_recovered():
    rng = np.random.default_rng(0)
    level, slope = rng.normal(0, 3, 800), rng.choice([-0.5, 0.5], 800)
    death = rng.exponential(np.where(slope > 0, 4, 16))
    subject, year = np.nonzero(np.arange(6) < death[:, None])
    y = pd.DataFrame({"event": death < 6, "time": death.clip(max=6)}).iloc[subject]
    model = SurvPFN().fit(pd.DataFrame({"a": level[subject] + slope[subject] * year}), y, year, subject=subject)
    new = model.at_landmark(pd.DataFrame({"a": [-1, -0.5, 0, 1, 0.5, 0]}), list("uuuddd"), [0, 1, 2] * 2, given=2)
    # About 250 subjects of each kind reach the start, so three standard errors are 0.09.
    np.testing.assert_allclose(model.predict_survival(new, 4, 2)[:, 0], np.exp([-2 / 4, -2 / 16]), atol=0.09)


def test_median_rmst_and_per_row_starts_match_the_curve(study, model):
    x, grid = select_current_visits(model, study)[:40], np.linspace(START, 5.5, 3501)
    survival, median = model.predict_survival(x, grid, START), model.predict_median(x, START)
    has_median = survival[:, -1] <= 0.5
    assert has_median.any()
    assert (median[~has_median] > grid[-1]).all()
    np.testing.assert_allclose(median[has_median], grid[(survival[has_median] <= 0.5).argmax(1)], atol=2e-3)
    np.testing.assert_allclose(model.predict_rmst(x, 5.5, START), np.trapezoid(survival, grid), rtol=2e-3)
    starts = START + np.arange(4) / 2
    single_row = [model.predict_survival(x[row : row + 1], start + 1, start)[0] for row, start in enumerate(starts)]
    np.testing.assert_allclose(model.predict_survival(x[:4], 1, starts, elapsed=True), single_row, atol=1e-6)


def test_model_file_round_trips(study, model, tmp_path):
    model.save(tmp_path / "model")
    loaded = SurvPFN.load(tmp_path / "model")
    actual, expected = (
        m.predict_survival_interval(select_current_visits(m, study), TIMES, given=START) for m in (loaded, model)
    )
    assert loaded.forecasts_
    np.testing.assert_array_equal(actual, expected)


def test_held_covariates_equal_the_fit_on_start_stop_rows(study, long_form):
    held, start_stop = SurvPFN(covariates="held").fit(study.x, long_form), SurvPFN().fit(study.x, study.outcome)
    assert not held.forecasts_
    assert not start_stop.forecasts_
    np.testing.assert_array_equal(held.predict(study.x), start_stop.predict(study.x))


def test_score_is_close_to_that_of_the_true_risk(study, long_form, model):
    rows, landmark_outcome = study.select_at_landmark(START)
    first = study.x.iloc[rows].assign(a=lambda x: x.a - visits.DRIFT * study.entry[rows])
    risk = RISK_FUNCTIONS["linear"](first)
    truth = (risk[:, None] > risk)[
        (landmark_outcome.event[:, None] > 0) & (landmark_outcome.time[:, None] < landmark_outcome.time)
    ].mean()
    assert model.score(study.x, long_form) == pytest.approx(truth, abs=0.04)  # two standard errors of the latter


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda x, y: (x, y.drop(columns="entry")), "Rows 0 and 1 are of one subject and start at the same time"),
        (lambda x, y: (x, y.assign(time=y.time + (y.index == 1))), "Rows 0 and 1 .* different outcomes"),
        (lambda x, y: (x, y.assign(time=y.entry + 0.1, event=1)), "go on after an event.* RecurrentSurvPFN"),
        (lambda x, y: (x, y.assign(subject=y.subject.mask(y.index == 4))), "'subject', row 4: nan is missing"),
        (lambda x, y: (x, y.assign(entry=y.entry + 9 * (y.subject == 0))), "'entry', row 0: 9.0 is not before"),
        (lambda x, y: (x.assign(landmark=x.a), y), "column 'landmark', a name that is reserved"),
        (lambda x, y: (x, y.assign(lower=y.time, upper=y.time)), "Interval censoring cannot be combined with subject"),
    ],
)
def test_invalid_visits_raise_a_specific_error(study, long_form, corrupt_input, message):
    with pytest.raises(SurvPFNError, match=message):
        SurvPFN().fit(*corrupt_input(study.x, long_form))


def test_unsupported_forecast_operations_raise(study, long_form, model):
    for call, message in [
        (lambda: model.predict(select_current_visits(model, study), given=0.1), "after the forecast's start at 0.1"),
        (lambda: model.score(study.x, study.outcome), "scored by subject"),
        (lambda: model.recalibrate(study.x, study.outcome), "cannot be recalibrated"),
        (lambda: model.at_landmark(study.x, study.subject, study.entry, np.nan), "given must be finite"),
        (lambda: model.with_history(study.x[:2], ["a", "a"], [1, 1]), "the same visit"),
        (lambda: SurvPFN(covariates="fixed").fit(study.x, long_form), "Choose 'forecast' or 'held'"),
        (lambda: SurvPFN(ROOT / "tests/fixtures/v1/paper.safetensors").fit(study.x, long_form), "repeated-visit"),
    ]:
        with pytest.raises(SurvPFNError, match=message):
            call()


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(2, 25), st.sampled_from([1e-6, 0.5]), st.integers(1, 2))
def test_small_studies_give_an_input_error_or_valid_forecasts(seed, subjects, step, causes):
    rng = np.random.default_rng(seed)
    cohort = visits.simulate_visits(rng, RISK_FUNCTIONS["curved"], subjects)[0]
    entry, time = (np.ceil(values / step) * step for values in (cohort.entry, cohort.outcome.time))
    outcome = replace(
        cohort.outcome, entry=entry, time=time, event=cohort.outcome.event * (1 + cohort.subject % causes)
    )
    cohort = replace(cohort, x=cohort.x.mask(rng.random(cohort.x.shape) < 0.2), outcome=outcome)
    cohort = cohort[np.flatnonzero((time > entry) & (rng.random(len(time)) < 0.9))]  # with gaps and late entry
    try:
        model = SurvPFN().fit(cohort.x, cohort.outcome, subject=cohort.subject)
    except InputError as error:
        assert str(error).endswith(".")
        return
    x = model.with_history(cohort.x, cohort.subject, cohort.entry)
    times = np.linspace(cohort.entry, model.follow_up_end(cohort.entry), 6).T
    actual = model.predict_outputs(x, ["survival", "interval", "incidence", "risk", "rmst"], times, cohort.entry)
    survival, (lower, upper) = actual["survival"], actual["interval"]
    assert (survival[:, 0] == 1).all()
    assert (np.diff(survival) <= 1e-12).all()
    assert np.isfinite(actual["risk"]).all()
    assert ((lower <= survival + 1e-12) & (survival <= upper + 1e-12)).all()
    assert np.allclose(survival + actual["incidence"].sum(0), 1)
    assert (actual["rmst"] >= 0).all()
    assert (actual["rmst"] <= np.ptp(times, axis=1) + 1e-9).all()
