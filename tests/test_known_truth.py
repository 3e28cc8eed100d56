"""The shipped weights against simulations with known ground truth."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array, simulate_cohort

from survpfn import SurvPFN, SurvPFNError, UnseenLevelWarning, UnsupportedTimeWarning
from survpfn.benchmarks.truth.small_cohorts import SmallCohortBenchmark, compute_linear_risk, compute_nonlinear_risk

SETTINGS = ["measure_competing_risks_error", "measure_delayed_entry_error", "measure_time_varying_error"]


@pytest.mark.parametrize("setting", SETTINGS)
def test_error_is_close_to_cox_when_cox_is_correctly_specified(setting):
    survpfn_error, cox_error = getattr(SmallCohortBenchmark(replicate_count=30), setting)(compute_linear_risk)
    assert survpfn_error < 1.1 * cox_error


@pytest.mark.parametrize("setting", SETTINGS)
def test_error_is_below_cox_when_cox_is_misspecified(setting):
    survpfn_error, cox_error = getattr(SmallCohortBenchmark(replicate_count=3), setting)(compute_nonlinear_risk)
    assert survpfn_error < 0.5 * cox_error


@pytest.mark.parametrize("visits", [0, 10])
@pytest.mark.parametrize(("ratio", "low", "high"), [(1, 0.94, 1.06), (2, 1.8, 2.2)])
def test_hazard_ratio_of_a_time_dependent_treatment_is_recovered(ratio, low, high, visits):
    assert low < SmallCohortBenchmark(replicate_count=60).estimate_treatment_hazard_ratio(ratio, visits) < high


def test_interaction_is_detected_among_200_columns():
    assert (
        SmallCohortBenchmark(replicate_count=3).estimate_xor_log_hazard_ratio() > 1.1
    )  # the project's target; the truth is 1.5


def test_predicted_event_count_is_calibrated_with_few_events():
    assert SmallCohortBenchmark(replicate_count=60).measure_few_events_risk_ratio() == pytest.approx(1, abs=0.15)


def test_snapshot_strong_effect_of_a_rare_indicator_is_recovered():
    assert (
        SmallCohortBenchmark(replicate_count=40).estimate_rare_indicator_hazard_ratio(300) > 3
    )  # three patients; some shrinkage is right
    assert SmallCohortBenchmark().estimate_rare_indicator_hazard_ratio(3000) > 4


def test_snapshot_null_or_protective_rare_indicator_is_not_estimated_as_harmful():
    assert 0.85 < SmallCohortBenchmark(replicate_count=40).estimate_rare_indicator_hazard_ratio(300, 1) < 1.15
    assert SmallCohortBenchmark(replicate_count=40).estimate_rare_indicator_hazard_ratio(300, 0.2) < 0.55


def test_snapshot_crossing_hazards_are_recovered():
    assert SmallCohortBenchmark(replicate_count=40).measure_crossing_recovery(300) > 0.4
    assert SmallCohortBenchmark().measure_crossing_recovery(3000) > 0.8
    assert SmallCohortBenchmark().measure_crossing_recovery(3000, crossing_time=1.6) > 0.65


def test_snapshot_baseline_smoothing_reduces_small_sample_error_and_preserves_a_spike():
    survpfn_error, kaplan_meier_error = SmallCohortBenchmark(replicate_count=60).measure_marginal_curve_error(60)
    assert survpfn_error < 0.95 * kaplan_meier_error
    survpfn_error, kaplan_meier_error = SmallCohortBenchmark().measure_marginal_curve_error(1000, spike_fraction=0.2)
    assert survpfn_error < 1.15 * kaplan_meier_error


def test_risk_score_ranks_rows_by_the_probability_of_the_earlier_event():
    # One arm has early events and the other late ones. Most rows are censored, so the late events have full weight.
    rng = np.random.default_rng(0)
    is_late = np.arange(6000) % 2
    event_time = np.where(rng.random(6000) < 0.1 + 0.06 * is_late, rng.uniform(0, 1, 6000) + is_late, np.inf)
    assert (event_time[1::2, None] < event_time[::2]).mean() > (event_time[1::2, None] > event_time[::2]).mean()
    model = SurvPFN().fit(is_late[:, None], make_survival_array(event_time < 2, np.minimum(event_time, 2)))
    early_risk, late_risk = model.predict(np.array([[0], [1]]))
    assert late_risk > early_risk


def test_snapshot_duplicated_columns_do_not_inflate_the_effect():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=600)
    x = latent[:, None] + 1e-4 * rng.normal(size=(600, 500)) * (np.arange(500) % 2)
    model = SurvPFN().fit(x, make_survival_array(np.ones(600, bool), rng.exponential(np.exp(-3 * latent))))
    assert np.abs(model.predict_survival(x, 1)[:, 0] - np.exp(-np.exp(3 * latent))).mean() < 0.03


@pytest.mark.parametrize(
    ("risk", "row_count", "column_count"),
    [
        (compute_linear_risk, 100, 5),
        (compute_linear_risk, 1000, 30),
        (compute_nonlinear_risk, 300, 10),
        (compute_nonlinear_risk, 3000, 5),
    ],
)
def test_interval_coverage_is_near_nominal(risk, row_count, column_count):
    assert 0.85 <= SmallCohortBenchmark(replicate_count=40).measure_coverage(risk, row_count, column_count) <= 0.95


def test_predictions_are_invariant_to_splitting_rows():
    x, y = simulate_cohort(300)
    x["id"], x["site"] = [f"P{i}" for i in x.index], np.where(x.index < 2, "rare", "usual")
    rng = np.random.default_rng(0)
    split_times = np.sort(rng.random((300, 4)), 1) * np.array(y.time)[:, None]
    split_times[::2] = np.floor(split_times[::2])  # also exactly on other rows' event times
    entry, stop = np.c_[np.zeros(300), split_times].ravel(), np.c_[split_times, y.time].ravel()
    event = np.c_[np.zeros((300, 4), bool), y.event].ravel()
    is_nonempty = stop > entry
    split = SurvPFN().fit(
        x.loc[x.index.repeat(5)][is_nonempty], make_survival_array(event, stop)[is_nonempty], entry[is_nonempty]
    )
    times = [50, 365, 1000]
    predictions = []
    for model in (split, SurvPFN().fit(x, y)):
        with pytest.warns(UnseenLevelWarning, match="'rare'"):  # two subjects, however many rows they have
            predictions.append(model.predict_survival(x, times))
    np.testing.assert_allclose(*predictions, atol=5e-5)


def test_early_event_in_a_tiny_risk_set_does_not_drive_survival_to_zero():
    rng = np.random.default_rng(0)
    entry = np.append([0, 0], rng.uniform(1, 2, 400))
    time = np.append([0.5, 4], entry[2:] + rng.exponential(10, 400))
    x = pd.DataFrame({"a": rng.normal(size=402)})
    model = SurvPFN().fit(x, make_survival_array(np.ones(402, bool), time), entry)
    assert 1 < model.start_ < 1.1
    assert model.predict_survival(x, 3).mean() == pytest.approx(np.exp(-0.2), abs=0.05)
    assert model.predict_survival(x, 1, given=0).mean() > 0.9


def test_times_with_an_empty_risk_set_are_not_predicted():
    rng = np.random.default_rng(0)
    entry = np.append(rng.uniform(50, 52, 100), rng.uniform(70, 72, 100))
    x = rng.normal(size=(200, 1))
    model = SurvPFN().fit(x, make_survival_array(rng.random(200) < 0.5, entry + rng.uniform(2, 8, 200)), entry)
    with pytest.warns(UnsupportedTimeWarning):
        assert np.isnan(model.predict_survival(x[:1], [30, 55, 65, 75])[0]).tolist() == [True, False, True, True]
    assert np.isfinite(model.predict_survival(x, 75, given=72)).all()
    with pytest.raises(SurvPFNError, match="Nobody was at risk at time 65"):
        model.predict_survival(x, 75, given=65)
