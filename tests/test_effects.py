"""The table of hazard ratios and selected terms, against the simulation's true effects."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_cli_succeeds, make_survival_array
from sksurv.linear_model import CoxPHSurvivalAnalysis

from survpfn import SurvPFN, SurvPFNError
from survpfn.benchmarks.truth.scoring import SCENARIOS, generate_cases


def simulate_clinical_cohort(seed, row_count):
    rng = np.random.default_rng(seed)
    stage = rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
    x = pd.DataFrame(
        {
            "age": rng.normal(60, 8, row_count).round(),
            "treated": rng.random(row_count) < 0.4,
            "stage": np.array(["I", "II", "III"])[stage],
        }
    )
    event_time, censoring_time = (
        rng.exponential(np.exp(-0.04 * (x.age - 60) + 0.5 * x.treated - 0.4 * stage)),
        rng.uniform(0, 4, row_count),
    )
    return x, make_survival_array(event_time < censoring_time, np.minimum(event_time, censoring_time))


def fit_selected_terms(name, row_count=5000):
    cohort = next(generate_cases(SCENARIOS[name], row_count, 1)).cohort
    return SurvPFN().fit(cohort.x, cohort.outcome).effects(0.99).query("kind != 'ratio'")


def test_hazard_ratios_and_interval_widths_match_cox_on_a_large_cohort():
    x, y = simulate_clinical_cohort(0, 8000)
    table = SurvPFN().fit(x, y).effects()
    assert table[["column", "level", "reference"]].to_numpy().tolist() == [
        ["age", "65", "55"],
        ["treated", "True", "False"],
        ["stage", "II", "I"],
        ["stage", "III", "I"],
    ]
    design = np.column_stack([x.age / 10, x.treated, x.stage == "II", x.stage == "III"])
    standard_error = np.sqrt(np.linalg.inv(np.cov(design.T) * y.event.sum()).diagonal())  # Schoenfeld's approximation
    assert (
        np.abs(np.log(table.hazard_ratio) - CoxPHSurvivalAnalysis().fit(design, y).coef_) < 1.5 * standard_error
    ).all()
    width_ratio = np.log(table.upper / table.lower) / (2 * 1.96 * standard_error)
    # Allowing for nonlinear effects widens an interval somewhat, and nothing should narrow it.
    assert (width_ratio > 0.8).all()
    assert (width_ratio < 2).all()
    assert "association" in table.attrs["note"]
    assert table.description.str.contains("associated").all()


def test_intervals_cover_the_true_hazard_ratios():
    is_covered = []
    for seed in range(40):
        table = SurvPFN().fit(*simulate_clinical_cohort(seed, 400)).effects(0.9).query("kind == 'ratio'")
        age_difference = float(table.level[0]) - float(table.reference[0])
        true_ratios = np.exp([0.04 * age_difference, -0.5, 0.4, 0.8])
        is_covered.append((table.lower < true_ratios) & (true_ratios < table.upper))
    assert np.mean(is_covered) > 0.9 - 3 * np.sqrt(0.9 * 0.1 / 160)


def test_threshold_is_reported_with_its_cut_point_and_hazard_ratio():
    (row,) = fit_selected_terms("top 2%").itertuples()
    assert (row.kind, row.column) == ("threshold", "x0")
    assert row.lower < np.exp(2.3) < row.upper
    assert float(re.search(r"where x0 > ([\d.]+)\. It ", row.description)[1]) == pytest.approx(2.05, abs=0.05)


def test_interaction_curve_and_time_window_are_reported():
    (rule,) = fit_selected_terms("three-way rule").itertuples()
    assert (rule.kind, rule.column) == ("interaction", "x0 and x1 and x2")
    assert rule.lower < np.exp(1.5) < rule.upper
    assert fit_selected_terms("U shape").description.item().startswith("The association with x0 is curved. It ")
    windows = fit_selected_terms("passing harm").query("kind == 'time window'")
    start, end = re.search(r"where exposed is True from time (\S+) to (\S+)\. It ", windows.description.item()).groups()
    assert [float(start), float(end)] == pytest.approx([35, 40], abs=0.5)
    assert windows.lower.item() < 5 < windows.upper.item()


def test_effects_are_preserved_by_saving_and_scaled_by_recalibration(tmp_path):
    x, y = simulate_clinical_cohort(1, 2000)
    model = SurvPFN().fit(x, y)
    model.save(tmp_path / "m.model")
    pd.testing.assert_frame_equal(SurvPFN.load(tmp_path / "m.model").effects(), model.effects())
    recalibrated = model.recalibrate(x, y[np.random.default_rng(0).permutation(len(y))])
    slope = recalibrated.calibration_slope_[1]
    assert slope < 0.3
    expected = slope * np.log(model.effects().hazard_ratio)
    np.testing.assert_allclose(np.log(recalibrated.effects().hazard_ratio), expected, atol=0.05)


def test_effects_have_rows_per_cause_and_none_without_covariates():
    x, y = simulate_clinical_cohort(2, 300)
    causes = pd.DataFrame({"event": y.event * (1 + x.index % 2), "time": y.time})
    assert SurvPFN().fit(x, causes).effects().query("kind == 'ratio'").cause.tolist() == [1] * 4 + [2] * 4
    null_model = SurvPFN().fit(x[[]], y)
    assert null_model.effects().empty
    with pytest.raises(SurvPFNError, match="between 0 and 1"):
        null_model.effects(95)


def test_interval_covers_when_the_risk_set_peaks_after_the_last_event():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"exposed": rng.random(2040) < 0.5})
    # Only a few rows are at risk at a time, until the last forty enter together and have no event.
    entry = np.r_[np.arange(2000) / 6, np.full(40, 400)]
    event_time = np.r_[rng.exponential(np.where(x.exposed[:2000], 1, 3)), np.full(40, 9)]
    model = SurvPFN().fit(x, make_survival_array(event_time < 0.8, entry + event_time.clip(max=0.8)), entry)
    assert model.start_ == 400
    ratio = model.effects(0.99).iloc[0]
    assert 1 < ratio.lower < 3 < ratio.upper


@pytest.mark.parametrize("time_step", [None, 1.0])
def test_ratio_is_the_mean_over_events_up_to_the_horizon(time_step):
    rng = np.random.default_rng(0)
    treated, threshold = rng.integers(2, size=8000), rng.exponential(size=8000)
    early_hazard, late_hazard = 0.25 * 0.5**treated, 0.1 * 1.5**treated
    event_time = np.where(
        threshold < 3 * early_hazard, threshold / early_hazard, 3 + (threshold - 3 * early_hazard) / late_hazard
    )
    censoring_time = np.minimum(rng.exponential(7, 8000), 25)
    event, time = event_time < censoring_time, np.minimum(event_time, censoring_time)
    time = np.ceil(time / time_step) * time_step if time_step else time
    model = SurvPFN().fit(pd.DataFrame({"treated": treated}), make_survival_array(event, time))
    assert model.effects().attrs["horizon"] == 25
    for horizon in (3, 6, 25):
        event_times = time[event & (time <= horizon)]
        table = model.effects(horizon=horizon)
        expected = np.log(np.where(event_times <= 3, 0.5, 1.5)).mean()
        standard_error = 2 / np.sqrt(len(event_times))  # Schoenfeld's approximation
        assert np.log(table.hazard_ratio[0]) == pytest.approx(expected, abs=3 * standard_error)
        assert f"up to time {horizon}." in table.attrs["note"]
    for horizon in (0, -1, 26, np.nan, [3, 6]):
        with pytest.raises(SurvPFNError, match="horizon"):
            model.effects(horizon=horizon)


def test_command_takes_the_horizon_on_the_cohorts_time_scale_and_marks_shrunk_ratios(tmp_path):
    path = ROOT / "tests/fixtures/v3/landmark.model"  # its hazards are on a transformed time scale
    model = SurvPFN.load(path)
    horizon = round(float(np.median(model.typical_times_)), 2)
    output = assert_cli_succeeds("effects", path, "--horizon", horizon, "-o", tmp_path / "effects.csv").output
    assert f"up to time {horizon:g}." in output
    assert "upper shrunk" in output
    actual = pd.read_csv(tmp_path / "effects.csv").hazard_ratio
    np.testing.assert_allclose(actual, model.effects(horizon=horizon).hazard_ratio, rtol=1e-6)
    assert not np.allclose(actual, model.effects().hazard_ratio, rtol=1e-4, equal_nan=True)
