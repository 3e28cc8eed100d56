"""Recalibration to a hospital whose hazard differs in level, slope and shape."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array
from sksurv.nonparametric import kaplan_meier_estimator

from survpfn import SurvPFN, SurvPFNError

TIMES = np.array([0.5, 1.0, 2.0])


def compute_true_hazard(x, level=1.0, slope=1.0, shape=1.0, times=TIMES):
    return 0.3 * level * np.exp(slope * (0.9 * x.a - 0.6 * x.b)).to_numpy()[:, None] * times**shape


def simulate_hospital(rows, seed, level=1.0, slope=1.0, shape=1.0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    event_time = (rng.exponential(size=rows) / compute_true_hazard(x, level, slope, times=np.ones(1))[:, 0]) ** (
        1 / shape
    )
    end = rng.uniform(1, 4, rows)
    return x, make_survival_array(event_time <= end, np.minimum(event_time, end))


@pytest.fixture(scope="module")
def original():
    return SurvPFN().fit(*simulate_hospital(4000, 0))


TEST_X = simulate_hospital(200, 1)[0]
POPULATION_SHIFT = {"level": 2.0, "slope": 0.6, "shape": 1.2}


def test_large_sample_recovers_level_slope_and_shape(original):
    adjusted, truth = (
        original.recalibrate(*simulate_hospital(4000, 2, **POPULATION_SHIFT)),
        np.exp(-compute_true_hazard(TEST_X, **POPULATION_SHIFT)),
    )
    assert adjusted.calibration_slope_[1] == pytest.approx(0.6, abs=0.06)  # three standard errors
    assert np.abs(adjusted.predict_survival(TEST_X, TIMES) - truth).mean() < 0.02
    assert np.abs(original.predict_survival(TEST_X, TIMES) - truth).mean() > 0.15


def test_intervals_cover_with_a_small_sample_and_narrow_with_a_large_one(original):
    truth, covered, widths = np.exp(-compute_true_hazard(TEST_X, **POPULATION_SHIFT)), [], []
    for seed, rows in enumerate([80] * 40 + [2000]):
        adjusted = original.recalibrate(*simulate_hospital(rows, seed + 10, **POPULATION_SHIFT))
        lower, upper = adjusted.predict_survival_interval(TEST_X, TIMES)
        covered.append(((lower <= truth) & (truth <= upper)).mean())
        widths.append((upper - lower).mean())
    assert 0.85 <= np.mean(covered[:-1]) <= 0.97
    assert widths[-1] < np.mean(widths[:-1]) / 2


def test_prior_bounds_the_slope_error_of_a_tiny_sample(original):
    slopes = np.array(
        [original.recalibrate(*simulate_hospital(12, seed)).calibration_slope_[1] for seed in range(100, 130)]
    )
    # Whatever the information I, the mode's deviation sqrt(I) / (I + 1 / 0.4^2) is at most half the prior's.
    assert np.sqrt(np.mean((slopes - 1) ** 2)) < 0.2 * (1 + 2 / np.sqrt(2 * len(slopes)))


def test_tied_times_match_kaplan_meier():
    def discretize_times(x, y):
        return x, make_survival_array(y.event & (y.time <= 1), np.ceil(2 * np.minimum(y.time, 1)) / 2)

    x, y = discretize_times(*simulate_hospital(6000, 5, level=2))
    adjusted = SurvPFN().fit(*discretize_times(*simulate_hospital(4000, 4))).recalibrate(x, y)
    times, expected = kaplan_meier_estimator(y.event, y.time)
    np.testing.assert_allclose(adjusted.predict_survival(x, times).mean(0), expected, atol=0.015)


def test_original_is_unchanged_and_the_copy_round_trips(original, tmp_path):
    before, sample = original.predict_survival(TEST_X, TIMES), simulate_hospital(100, 6, **POPULATION_SHIFT)
    adjusted = original.recalibrate(*sample)
    np.testing.assert_array_equal(original.predict_survival(TEST_X, TIMES), before)
    assert original.calibration_slope_ == {}
    adjusted.save(tmp_path / "model")
    expected = adjusted.predict_survival_interval(TEST_X, TIMES)
    for other in (SurvPFN.load(tmp_path / "model"), adjusted.recalibrate(*sample)):
        np.testing.assert_array_equal(other.predict_survival_interval(TEST_X, TIMES), expected)


def test_left_truncation_and_sample_weights_are_used(original):
    x, y = simulate_hospital(6000, 7, **POPULATION_SHIFT)
    rng, truth = np.random.default_rng(0), np.exp(-compute_true_hazard(TEST_X, **POPULATION_SHIFT))
    entry = rng.uniform(0, 1, len(x)) * (rng.random(len(x)) < 0.7)
    row_mask = (y.time > entry) & (y.event | (rng.random(len(x)) < 0.25))
    adjusted = original.recalibrate(x[row_mask], y[row_mask], entry[row_mask], np.where(y.event[row_mask], 1, 4))
    assert np.abs(adjusted.predict_survival(TEST_X, TIMES) - truth).mean() < 0.025


def test_causes_are_recalibrated_separately():
    x, y = simulate_hospital(3000, 8)
    rng = np.random.default_rng(0)
    model = SurvPFN().fit(x, make_survival_array(y.event * rng.choice([1, 2], len(x)), y.time))
    adjusted = model.recalibrate(x, make_survival_array(y.event * rng.choice([1, 2], len(x), p=[0.8, 0.2]), y.time))
    incidence = adjusted.predict_cumulative_incidence(x, 2)
    assert incidence[1].mean() / (incidence[1] + incidence[2]).mean() == pytest.approx(0.8, abs=0.03)


def test_invalid_recalibration_sample_raises(original):
    x, y = simulate_hospital(50, 9)
    for other, message in [
        (make_survival_array(y.event * 2, y.time), "cause 2"),
        (make_survival_array(y.event, y.time * 1e4 + 10), "time unit"),
        (pd.DataFrame({"lower": y.time, "upper": y.time + 1}), "right-censored"),
        (y[:10], "50 rows but y has 10"),
    ]:
        with pytest.raises(SurvPFNError, match=message):
            original.recalibrate(x, other)
