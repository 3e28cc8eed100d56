"""Predictions marginalise over a value that is missing only at prediction time."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array

from survpfn import SurvPFN
from survpfn.benchmarks.truth.scoring import SCENARIOS, compute_baseline_error, generate_cases, score_survpfn
from survpfn.stats import curves

TIMES = np.array([0.2, 1])


@pytest.fixture(scope="module")
def model():
    """Two causes with equal hazards, which triple with each stage. Stages are equally common."""
    rng = np.random.default_rng(0)
    stage = rng.integers(3, size=6000)
    x = pd.DataFrame({"stage": np.array(["I", "II", "III"])[stage], "noise": rng.normal(size=6000)})
    event_time = rng.exponential(3.0 ** (1 - stage))
    return SurvPFN().fit(
        x, pd.DataFrame({"event": rng.integers(1, 3, 6000) * (event_time < 3), "time": event_time.clip(max=3)})
    )


def compute_mixture_survival(times):
    """Return the true survival, averaged over the three stages."""
    return np.exp(-np.outer([1 / 3, 1, 3], times)).mean(0)


QUERIES = pd.DataFrame({"stage": [None, "II", None], "noise": 0.0})


def test_missing_level_gives_the_mean_survival_over_levels(model):
    np.testing.assert_allclose(model.predict_survival(QUERIES, TIMES)[0], compute_mixture_survival(TIMES), atol=0.025)
    for incidence in model.predict_cumulative_incidence(QUERIES, TIMES).values():
        np.testing.assert_allclose(incidence[0], (1 - compute_mixture_survival(TIMES)) / 2, atol=0.025)


def test_conditioning_on_survival_reweights_towards_low_risk_levels(model):
    assert model.predict_survival(QUERIES, 2, given=1)[0, 0] == pytest.approx(
        (compute_mixture_survival(2) / compute_mixture_survival(1)).item(), abs=0.03
    )
    per_row = model.predict_survival(QUERIES, 2, given=[1, 1, 0.5])[:, 0]
    np.testing.assert_allclose(
        per_row[[0, 2]], [model.predict_survival(QUERIES, 2, given=g)[0, 0] for g in (1, 0.5)], 1e-6
    )


def test_prediction_is_independent_of_missing_values_in_other_rows(model):
    separate = [model.predict_survival_interval(QUERIES[row : row + 1], TIMES) for row in range(3)]
    np.testing.assert_allclose(model.predict_survival_interval(QUERIES, TIMES), np.concatenate(separate, 1), atol=1e-6)


def test_incidence_of_an_incomplete_row_is_invariant_to_the_time_grid_and_chunk_size(model, monkeypatch):
    def predict_all_outputs(times):
        return model.predict_outputs(QUERIES, ["incidence", "survival", "median", "rmst"], times, given=[0, 0.1, 0.15])

    expected = predict_all_outputs(TIMES)
    np.testing.assert_allclose(expected["incidence"].sum(0) + expected["survival"], 1, atol=1e-12)
    np.testing.assert_allclose(predict_all_outputs(TIMES[1:])["incidence"], expected["incidence"][..., 1:], atol=1e-8)
    monkeypatch.setattr(curves, "CELLS_PER_CHUNK", 20)
    for name, values in predict_all_outputs(TIMES).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-12)


def test_missing_value_widens_the_interval_on_the_hazard():
    (case,) = generate_cases(SCENARIOS["lost at prediction"], 5000, 1)
    model = SurvPFN().fit(case.cohort.x, case.cohort.outcome)
    filled = case.queries.assign(driver=0.9 * case.queries.proxy)
    incomplete, complete = (np.log(model.predict_survival_interval(x, case.times[1])) for x in (case.queries, filled))
    assert (incomplete[0] / incomplete[1] > complete[0] / complete[1]).mean() > 0.99


def test_missing_indicator_is_imputed_from_correlated_columns():
    (case,) = generate_cases(SCENARIOS["lost flag"], 5000, 1)
    assert score_survpfn(case).error < compute_baseline_error(case, "Cox") / 2


@pytest.mark.parametrize("missing_count", [12, 400])
def test_informative_missingness_in_training_is_used_at_prediction(missing_count):
    rng = np.random.default_rng(0)
    x, is_missing = rng.normal(size=(2000, 2)), np.arange(2000) < missing_count
    x[is_missing, 0] = np.nan
    model = SurvPFN().fit(x, make_survival_array(np.ones(2000, bool), rng.exponential(np.where(is_missing, 0.05, 1))))
    assert model.predict_survival([[np.nan, 0]], 0.3).item() < np.exp(-0.3) / 2


@pytest.mark.parametrize(("row_count", "marker_count"), [(5000, 100), (400, 400)])
def test_half_of_a_correlated_panel_missing_costs_little_accuracy(row_count, marker_count, tmp_path):
    """The markers have correlation 0.5 and equal effects, so either half determines nearly all of the risk."""
    rng, half = np.random.default_rng(0), marker_count // 2
    values = (rng.normal(size=(row_count + 100, 1)) + rng.normal(size=(row_count + 100, marker_count))) / 2**0.5
    event_time = rng.exponential(np.exp(-2 * values[:row_count].mean(1)))
    model = SurvPFN().fit(values[:row_count], make_survival_array(event_time < 1, event_time.clip(max=1)))
    complete = values[row_count:]
    incomplete = np.where(np.arange(marker_count) < half, np.nan, complete)
    missing_mean = complete[:, half:].sum(1) / (half + 1)  # the conditional mean of each missing marker
    filled = np.where(np.isnan(incomplete), missing_mean[:, None], complete)
    survival = model.predict_survival(incomplete, 0.5)
    assert np.abs(survival - model.predict_survival(filled, 0.5)).mean() < 0.015
    model.save(tmp_path / "panel.model")
    np.testing.assert_allclose(
        SurvPFN.load(tmp_path / "panel.model").predict_survival(incomplete[:3], 0.5), survival[:3], atol=1e-6
    )
